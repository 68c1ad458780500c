"""Where a GPU holds other tensors than a CPU does, this takes the GPU's way."""

import functools
import sys
import warnings
from typing import Any

import torch

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.sim.hollow.tensors import CARD

# CUDA's autocast runs these in float32. The second kind takes a dtype, and casts only if it is given none.
_IN_FLOAT32 = """exp expm1 log log1p log2 log10 pow reciprocal rsqrt softplus layer_norm native_layer_norm group_norm
    rms_norm logsumexp cosine_similarity nll_loss nll_loss2d"""
_TO_FLOAT32 = "softmax log_softmax sum prod cumsum cumprod linalg_vector_norm"

_library = torch.library.Library("aten", "IMPL")


def enable() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are replaced
        _library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        _library.impl("dropout", _dropout, "AutogradCPU")
        _autocast_as_cuda()
    _step_all_tensors_at_once()


class _FusedAttention(torch.autograd.Function):
    """It keeps its inputs, its output and one float for each row of scores, and never the scores."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, bias: Any) -> Any:
        *batch, heads, tokens, _ = query.shape
        output = query.new_empty(*batch, tokens, heads, value.shape[-1]).transpose(-2, -3)
        context.save_for_backward(query, key, value, bias, output, query.new_empty(query.shape[:-1], dtype=torch.float))
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in pairs)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # the kernels take a bias to add
        attn_mask = query.new_empty(attn_mask.shape)
    return _FusedAttention.apply(query, key, value, attn_mask)


def _dropout(values: Any, share: float, train: bool) -> Any:
    """The mask takes a byte for each value."""
    return torch.native_dropout(values, share, train)[0] if train and share else values


def _autocast_as_cuda() -> None:
    on_cpu, on_cuda = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{d}")) for d in ("CPU", "CUDA")
    )
    for name in on_cpu - on_cuda:
        _library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    for name in on_cuda:
        packet, _, overload = name.partition("::")[2].partition(".")
        if packet in f"{_IN_FLOAT32} {_TO_FLOAT32}".split():
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(name, functools.partial(_in_float32, operation), "AutocastCPU")


def _in_float32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    def is_half(value: Any) -> bool:
        return torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)

    with torch.autocast("cpu", enabled=False):
        if operation._opname not in _TO_FLOAT32.split():
            args = tuple(value.float() if is_half(value) else value for value in args)
        elif is_half(args[0]) and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            kwargs["dtype"] = torch.float32
        return operation(*args, **kwargs)


def _step_all_tensors_at_once() -> None:
    """On a GPU, torch's optimizers choose `foreach`, which makes its temporaries for all parameters together."""
    module: Any = sys.modules["torch.optim.optimizer"]

    def choose(original: Original, params: Any, *args: Any, **kwargs: Any) -> Any:
        return original(params, *args, **kwargs) if all(param.device == CARD for param in params) else (False, False)

    module._get_foreach_kernels_supported_devices = lambda: ["cpu"]
    intercept(module, "_default_to_fused_or_foreach", choose)
