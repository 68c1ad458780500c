"""Trainable parameters that lie in no sharded model, such as a loss's own, and that all ranks are to train as one."""

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensor_table import TensorTable

_shared = TensorTable()


def share(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        _shared.setdefault(parameter, True)


def is_shared(parameter: Tensor) -> bool:
    return _shared.get(parameter, False)
