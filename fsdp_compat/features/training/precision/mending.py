"""Gives an operation one dtype where it refuses fp32 beside 16 bits. Every other operation runs as it is.

Unlike autocast, this widens no norm or softmax, and reaches operations such as `lerp` and `index_put`.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fsdp_compat.engine.library_types import DType, Module
from fsdp_compat.fsdp.tensors import base_of, is_compiling

HALVES = (torch.bfloat16, torch.float16)


def operations(names: str) -> frozenset[Any]:
    homes = torch, torch.Tensor, nn.functional
    return frozenset(getattr(home, name) for home in homes for name in names.split() if hasattr(home, name))


# These compute in 16 bits, as under autocast or FSDP's own cast. Any other is widened, which loses nothing.
NARROWED = operations(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addbmm baddbmm einsum tensordot prelu "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d layer_norm group_norm "
    "scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell"
)
PRODUCTS = operations("linear matmul __matmul__ mm bmm conv1d conv2d conv3d")
# These write to their statistics, which therefore cannot be cast.
WITH_STATISTICS = operations("batch_norm instance_norm")
# These accept two dtypes, and on some releases their backward pass does not.
REFUSE_LATER = operations("mse_loss smooth_l1_loss huber_loss soft_margin_loss")
# With these an fp32 vector would widen a 16-bit activation, or no longer match an input that was rounded like it.
BROADCASTS = operations(
    "add sub mul div addcmul __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ cat "
    "eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
)
WIDENINGS = operations("float to type type_as")
# A collective or custom kernel may fill any argument, and a backward pass must not run twice.
_OPAQUE = ("torch.distributed", "torch._ops", "torch.autograd")


class Mending(torch.overrides.TorchFunctionMode):
    """For one forward pass, and for what activation checkpointing recomputes of it."""

    def __init__(self, recurrent: list[Any]) -> None:
        super().__init__()
        self.recurrent = recurrent  # the model's RNN modules, which check their input's dtype in Python
        self.has_mended = False
        self.wide_buffers: set[int] = set()  # the ids of those that are fp32 here, and 16-bit on stock

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.recurrent:
                stack.enter_context(module.register_forward_pre_hook(self._cast_sequence))
            with self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():  # a traced operation cannot be tried, and these never take two dtypes
            args, kwargs = (function in PRODUCTS and _in_one_dtype(function, args, kwargs)) or (args, kwargs)
            return function(*args, **kwargs)
        if self.wide_buffers and function in BROADCASTS:
            args = self._with_narrow_buffers(args)
        elif (
            function in WIDENINGS and args and self._is_wide_buffer(args[0]) and _names_a_dtype(function, args, kwargs)
        ):
            args = args[0].detach(), *args[1:]  # the model asks for fp32, so the result must not count as the buffer
        elif function in WIDENINGS and len(args) > 1 and self._is_wide_buffer(args[1]) and args[0].dtype in HALVES:
            args = args[0], args[1].to(args[0].dtype), *args[2:]
        mended = _in_one_dtype(function, args, kwargs) if function in REFUSE_LATER else None
        if not mended:
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                # Subclasses mean no memory or a lost rank.
                is_opaque = str(getattr(function, "__module__", "")).startswith(_OPAQUE)
                if type(error) is RuntimeError and not is_opaque:
                    mended = _in_one_dtype(function, args, kwargs)
                if not mended:
                    raise
        if mended:
            self.has_mended = True
            result = function(*mended[0], **mended[1])
        return result

    def _is_wide_buffer(self, value: Any) -> bool:
        return type(value) is torch.Tensor and not self.wide_buffers.isdisjoint((id(value), id(base_of(value))))

    def _with_narrow_buffers(self, args: Any) -> Any:
        """An activation gets the 16-bit buffer that it gets on stock. What has the buffer's size may be its update."""
        floats = floats_in(args)
        largest: Any = max(floats, key=torch.numel, default=None)
        if type(largest) is not torch.Tensor or largest.dtype not in HALVES:
            return args

        def narrowed(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(map(narrowed, arg))
            is_broadcast = self._is_wide_buffer(arg) and arg.dim() and arg.numel() < largest.numel()
            self.has_mended |= bool(is_broadcast)
            return arg.to(largest.dtype) if is_broadcast else arg

        return narrowed(args)

    def _cast_sequence(self, module: Module, args: Any) -> Any:
        dtype, floats = module.weight_ih_l0.dtype, floats_in(args[:1])
        if dtype not in HALVES or not floats or floats[0].dtype is not torch.float32:
            return None
        self.has_mended = True
        return args[0].to(dtype), *args[1:]


def _names_a_dtype(function: Any, args: Any, kwargs: Any) -> bool:
    given = *args[1:], *kwargs.values()
    return function is not torch.Tensor.to or any(isinstance(each, torch.dtype | torch.Tensor) for each in given)


def floats_in(values: Iterable[Any]) -> list[Any]:
    flat = [item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,))]
    return [item for item in flat if isinstance(item, torch.Tensor) and item.dtype in (torch.float32, *HALVES)]


def _in_one_dtype(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments anew, or None if they hold no fp32 tensor beside a 16-bit one."""
    floats = floats_in((*args, *kwargs.values()))
    halves = [tensor.dtype for tensor in floats if tensor.dtype in HALVES]
    if not halves or len(halves) == len(floats):
        return None
    spared = 0
    if function in WITH_STATISTICS:
        at = 3 if function in (torch.batch_norm, torch.instance_norm) else 1
        dtype = floats_in((kwargs.get("running_mean"), *args[at : at + 1], *floats[1:]))[0].dtype
        spared = 1 if dtype is torch.float32 else 0  # they accept a 16-bit input beside fp32 vectors
    elif isinstance(kwargs.get("out"), torch.Tensor):
        dtype = kwargs["out"].dtype
    elif function in NARROWED:
        dtype = halves[0]
    else:
        dtype = floats[0].dtype if _is_in_place(function) else torch.float32
    return (*args[:spared], *_cast(args[spared:], dtype)), {name: _cast(value, dtype) for name, value in kwargs.items()}


def _is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _cast(value: Any, dtype: DType) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value.to(dtype) if isinstance(value, torch.Tensor) and floats_in([value]) else value
