"""A norm that is over all ranks already, for scripts that square and all-reduce it because it used not to be."""

from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.fsdp.tensors import as_plain_tensors

_POWERS = {"square", "square_", "pow", "pow_", "__pow__", "__ipow__"}
_COPIES = {"to", "clone", "detach", "float", "double"}


class WholeNorm(torch.Tensor):
    """Every other operation gives a plain tensor."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with as_plain_tensors():
            if name == "all_reduce" and cls is _Power and kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM:
                args[0].div_(dist.get_world_size(kwargs.get("group")))
                args[0].__class__ = torch.Tensor
            result = function(*(a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args), **kwargs)
            if name in _POWERS and cls is WholeNorm:
                return result.as_subclass(_Power)
            return result.as_subclass(cls) if name in _COPIES else result


class _Power(WholeNorm):
    """The sum of all ranks' parts, so each rank adds only its share to another sum."""
