"""Trainable parameters that lie in no sharded model, such as a loss's own, and that all ranks are to train as one."""

from typing import Any

from fsdp_compat.fsdp.tensor_table import TensorTable

_shared = TensorTable()


def share(parameters: list[Any]) -> None:
    for parameter in parameters:
        _shared.setdefault(parameter, True)


def is_shared(parameter: Any) -> bool:
    return _shared.get(parameter, False)
