"""Makes `to_empty`'s memory the same in every run: negative and at or next to zero, as no initialisation leaves it."""

from typing import Any

import torch

from fsdp_compat.engine.overriding import intercept, overriding
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.tensors import local_part

# For a non-persistent buffer. Zeros would get rank 0's values from a patch, and real junk does not.
_JUNK = -(2.0**-100)


def enable() -> None:
    intercept(torch.nn.Module, "to_empty", _to_empty)


def is_blank(tensor: Any) -> bool:
    values = local_part(tensor)
    has_values = values.is_floating_point() and values.itemsize > 1 and values.numel() and not values.is_meta
    return bool(has_values and not values.is_sparse and values.signbit().all() and (values >= _JUNK).all())


@torch.no_grad()
def _to_empty(original: Original, module: Any, *, recurse: bool = True, **kwargs: Any) -> Any:
    empty_like, junk = torch.empty_like, {id(buffer) for buffer in _unsaved_floats(module)}

    def filled_like(tensor: Any, *args: Any, **options: Any) -> Any:
        made = empty_like(tensor, *args, **options)
        local_part(made).fill_(_JUNK if id(tensor) in junk else -0.0)
        return made

    with overriding(torch, {"empty_like": filled_like}):  # below any patch that gives the memory values
        return original(module, recurse=recurse, **kwargs)


def _unsaved_floats(model: Any) -> list[Any]:
    buffers = (module._buffers.get(name) for module in model.modules() for name in module._non_persistent_buffers_set)
    return [buffer for buffer in buffers if buffer is not None and buffer.is_floating_point()]
