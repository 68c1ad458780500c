"""FSDP's cast of a unit's float inputs, which two patches correct through one wrapper. Imports no torch at the top."""

from typing import Any

from fsdp_compat.engine.library_types import DType, Tensor
from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp import compiling
from fsdp_compat.fsdp.targets import FSDP2_STATE, HAS_FSDP2

# Among the inputs of the FSDP2 pass that is running:
given: set[int] = set()  # the ids of those that remember their values
spared: dict[int, Tensor] = {}  # those that are not cast, by id


def with_values(cast: Any, source: Any) -> Any:
    import torch

    from fsdp_compat.features.training.precision.inputs import is_narrow, remembering

    if cast is source or source.dtype is not torch.float32 or not is_narrow(cast):
        return cast
    if compiling.has_been_asked():  # a tensor subclass would break its graphs
        return cast
    return remembering(cast, source)


def _cast_tensor(original: Original, dtype: DType, x: Any) -> Any:
    """FSDP2 casts the inputs of every unit, the root's first."""
    if id(x) in spared:
        return x
    cast = original(dtype, x)
    return with_values(cast, x) if id(x) in given else cast


FSDP2_CAST = Wrap(FSDP2_STATE, "_cast_fp_tensor", _cast_tensor, when=HAS_FSDP2, only_here=True)
