"""An input as FSDP has rounded it, which gets its own values back where the model widens it again.

Every operation sees and returns the dtypes that it does on stock, and the graph runs through the rounded tensor.
"""

from typing import Any

import torch

from fsdp_compat.engine.messages import announce
from fsdp_compat.features.precision.mending import HALVES, operations
from fsdp_compat.fsdp.tensors import as_plain_tensors, edits_of, is_compiling, map_tensors, tensors_in

ID = "float-inputs"
_LARGEST_CARRIED = 4096  # elements, for a result that keeps its fp32 values too: timesteps do, and images do not
_MOVES = operations(
    "__getitem__ view view_as reshape flatten squeeze unsqueeze expand expand_as broadcast_to permute transpose "
    "contiguous detach clone repeat repeat_interleave"
)
_CASTS = operations("to type type_as float double long int")
_ARITHMETIC = operations(
    "add sub mul div pow neg remainder __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ "
    "__mod__ __pow__ __neg__ log exp sqrt sin cos clamp outer einsum matmul __matmul__ where cat stack mse_loss "
    "l1_loss smooth_l1_loss huber_loss cross_entropy binary_cross_entropy_with_logits kl_div"
)


class Rounded(torch.Tensor):
    exact: Any
    edits: int  # an edit in place ends the likeness of the two

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if function in (torch.Tensor.__reduce_ex__, torch.Tensor.__deepcopy__):
                return function(args[0].as_subclass(torch.Tensor), *args[1:])
            result = function(*args, **kwargs)
            if is_compiling() or type(result) is not torch.Tensor or "out" in kwargs:
                return result
            if function in _MOVES or (function in _CASTS and result.dtype in HALVES):
                if not _is_intact(args[0]):
                    return result
                exact = args[0].exact
                moved = exact.to(result.device) if function in _CASTS else function(exact, *args[1:], **kwargs)
                return remembering(result, moved) if result.dtype in HALVES else result
            if function in _CASTS and _is_intact(args[0]):
                return _widened(args[0]).to(result)
            return _computed(function, args, kwargs, result) if function in _ARITHMETIC else result


def remembering(rounded: Any, exact: Any) -> Any:
    if (
        type(rounded) is not torch.Tensor
        or rounded.layout != torch.strided
        or rounded.is_nested
        or rounded.is_inference()
    ):
        return rounded
    rounded.__class__, rounded.exact, rounded.edits = Rounded, exact.detach(), edits_of(rounded)
    return rounded


def _is_intact(value: Any) -> bool:
    return type(value) is Rounded and value.edits == edits_of(value)


def _widened(tensor: Any) -> Any:
    announce(ID, "where the model computes with an input in fp32, mixed precision has not rounded it")
    wide = tensor.float()
    wide.data.copy_(tensor.exact)
    return wide


def _computed(function: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """In fp32 if the result is, or if it is small and comes from such inputs alone."""
    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    is_carried = result.dtype in HALVES and result.numel() <= _LARGEST_CARRIED and all(map(_is_intact, floats))
    if not is_carried and result.dtype is not torch.float32:
        return result
    args, kwargs = map_tensors(lambda tensor: _widened(tensor) if _is_intact(tensor) else tensor, (args, kwargs))
    exact = function(*args, **kwargs)
    return remembering(exact.to(result.dtype), exact) if is_carried and exact.dtype is torch.float32 else exact
