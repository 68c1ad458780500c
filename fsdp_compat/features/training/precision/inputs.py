"""An input as FSDP has rounded it, which gets its own values back where the model widens it again.

Every operation sees and returns the dtypes that it does on stock, and the graph runs through the rounded tensor.
"""

from typing import Any

import torch
from torch.distributed import distributed_c10d

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.features.training.precision.mending import HALVES, operations
from fsdp_compat.fsdp.tensors import as_plain_tensors, is_compiling, map_tensors, tensors_in, version_of

ID = "float-inputs"
_WIDEST_ROW = 32  # timesteps and targets are that narrow; images and features, which lose little, are not
# These hand out the input's own elements, which a model may subtract from its widened self or compare with it.
_MOVES = operations(
    "__getitem__ view view_as reshape flatten squeeze unsqueeze expand expand_as broadcast_to permute transpose "
    "contiguous detach clone repeat repeat_interleave t narrow select chunk split unbind flip roll gather "
    "index_select min max amin amax aminmax median nanmedian kthvalue topk sort cummin cummax"
)
_REPEATS = operations("repeat_interleave")
# These guard arithmetic, as in `where(x <= 1, (1 - x).sqrt(), 0)`, so they must see the values that it sees.
_ORDERINGS = operations("lt le gt ge __lt__ __le__ __gt__ __ge__ argsort argmin argmax")
_COMPARISONS = _ORDERINGS | operations("eq ne __eq__ __ne__ searchsorted bucketize")
_NUMBERS = operations("item tolist __float__")
# These edit the exact values too. After any other edit the rounded ones count.
_BOUNDS = operations("clamp_ clip_ clamp_min_ clamp_max_ round_ floor_ ceil_ trunc_")
_CASTS = operations("to type type_as float double long int")
_ARITHMETIC = operations(
    "add sub mul div pow neg remainder __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ "
    "__mod__ __pow__ __neg__ log exp sqrt sin cos clamp outer einsum matmul __matmul__ where cat stack mse_loss "
    "l1_loss smooth_l1_loss huber_loss cross_entropy binary_cross_entropy_with_logits kl_div "
    "abs min max minimum maximum mean sum std var cumsum diff floor ceil round trunc frac fmod floor_divide "
    "__floordiv__ log1p logit atanh erfinv"
)


class Rounded(torch.Tensor):
    exact: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if function in (torch.Tensor.__reduce_ex__, torch.Tensor.__deepcopy__, torch.Tensor.__format__):
                return function(args[0].as_subclass(torch.Tensor), *args[1:])
            if function in _NUMBERS and not is_compiling():
                return function(_widened(args[0]))
            if is_compiling() or "out" in kwargs:
                return function(*args, **kwargs)
            edits = version_of(args[0]) if args and _has_values(args[0]) else None
            result = function(*args, **kwargs)
            if function is distributed_c10d.all_reduce and args:  # the ranks must agree on the result
                args[0].__class__ = torch.Tensor
            elif function in _BOUNDS and args and _has_values(args[0]):
                with torch.no_grad():
                    function(args[0].exact, *args[1:], **kwargs)
            elif edits is not None and edits != version_of(args[0]) and _has_values(args[0]):
                args[0].exact.copy_(args[0].detach())  # an edit may leave the rounded value as it was
            elif function in _MOVES and _is_rearranged(function, args, kwargs, result):
                return _moved(result, function(args[0].exact, *args[1:], **kwargs))
            if type(result) is not torch.Tensor:
                return result
            if function in _ARITHMETIC or function in _COMPARISONS:
                return _computed(function, args, kwargs, result)
            if function in _CASTS and args and type(args[0]) is Rounded:
                return remembering(result, args[0].exact) if result.dtype in HALVES else _widened(args[0]).to(result)
            return result


def _has_values(tensor: Any) -> bool:
    return type(tensor) is Rounded and tensor.shape == tensor.exact.shape


def _is_rearranged(function: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Does the result hold elements of the first argument alone? A mask or counts would stall the host again."""
    if not args or not _has_values(args[0]):
        return False
    others = tensors_in((args[1:], kwargs))
    has_only_indices = all(tensor.dtype is torch.long and function not in _REPEATS for tensor in others)
    parts = result if isinstance(result, tuple) else [result]
    return has_only_indices and any(part.dtype == args[0].dtype and is_narrow(part) for part in parts)


def _moved(result: Any, exact: Any) -> Any:
    """A view's values are a view too, so an edit of either reaches both."""
    if isinstance(result, tuple):
        for part, exact_part in zip(result, exact, strict=True):
            _moved(part, exact_part)
        if result and result[-1].dtype is torch.long:  # indices, among which rounding makes ties
            result[-1].data = exact[-1]
    elif type(result) is torch.Tensor and is_narrow(result):
        result.__class__, result.exact = Rounded, exact
    return result


def is_narrow(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in HALVES and tensor.shape[1:].numel() <= _WIDEST_ROW


def remembering(rounded: Any, exact: Any) -> Any:
    if type(rounded) is torch.Tensor and is_narrow(rounded):
        alike = torch.empty_like(rounded, dtype=torch.float32).copy_(exact.detach())  # it must allow the same views
        rounded.__class__, rounded.exact = Rounded, alike
    return rounded


def with_same_inputs(function: Any, given: Any) -> Any:
    """Offloading hands a checkpoint's inputs back as plain tensors. `given` ends with them."""
    exacts = {at: value.exact for at, value in enumerate(given, -len(given)) if type(value) is Rounded}

    def run(*args: Any, **kwargs: Any) -> Any:
        for at, exact in exacts.items():
            remembering(args[at], exact)
        return function(*args, **kwargs)

    return run if exacts else function


def _widened(tensor: Tensor) -> Any:
    """An element that has been edited since, in whatever way, keeps its new value."""
    if not _has_values(tensor):
        return tensor
    announce(ID, "where the model computes with an input in fp32, mixed precision has not rounded it")
    wide = tensor.float()
    lost = (tensor.exact - wide.detach()).nan_to_num(0, 0, 0)
    return wide + lost * (tensor.exact.to(tensor.dtype) == tensor)


def _computed(function: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """In fp32 if the result or a compared tensor is, or if the result is narrow and comes from such inputs alone."""
    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    is_small = result.shape[1:].numel() <= _WIDEST_ROW if function in _ORDERINGS else is_narrow(result)
    is_carried = is_small and all(type(tensor) is Rounded for tensor in floats)
    deciding = floats if function in _COMPARISONS else [result]
    if not is_carried and all(tensor.dtype is not torch.float32 for tensor in deciding):
        return result
    args, kwargs = map_tensors(_widened, (args, kwargs))
    exact = function(*args, **kwargs)
    return remembering(exact.to(result.dtype), exact) if is_carried and exact.dtype is torch.float32 else exact
