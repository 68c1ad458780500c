"""Kernels that a GPU runs in one piece, for jobs that measure the card's memory.

By default the simulation takes attention and bitsandbytes' kernels apart, and holds every step's result on the card.
"""

import functools
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_ATTENTION = "_scaled_dot_product_fused_attention_overrideable"  # torch's place for a back end's own kernel
_OF_BITSANDBYTES = ("quantize_4bit", "dequantize_4bit", "optimizer_update_32bit", "optimizer_update_8bit_blockwise")
_aten, _bitsandbytes = (torch.library.Library(name, "IMPL") for name in ("aten", "bitsandbytes"))


def enable() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        _aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    _aten.impl(_ATTENTION, _forward, "PrivateUse1")
    _aten.impl(f"{_ATTENTION}_backward", _backward, "PrivateUse1")
    for name in _OF_BITSANDBYTES:
        _bitsandbytes.impl(name, functools.partial(_quantized, name), "PrivateUse1")


def _to(device: Any, values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), values)


def _quantized(name: str, *args: Any, **kwargs: Any) -> Any:
    operation, copies = getattr(torch.ops.bitsandbytes, name).default, _to("cpu", args)
    result = operation(*copies, **_to("cpu", kwargs))
    for argument, tensor, copy in zip(operation._schema.arguments, args, copies, strict=False):
        if argument.is_write and tensor is not None:
            tensor.detach().copy_(copy)
    return _to(next(filter(torch.is_tensor, args)).device, result)


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return getattr(torch.ops.aten, _ATTENTION)(query, key, value, mask, *args, **kwargs)[0]


def _attend(seed: int, dropout: float, is_causal: bool, scale: Any, *inputs: Any) -> Any:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return torch.ops.aten._scaled_dot_product_attention_math(
            *inputs, dropout_p=dropout, is_causal=is_causal, scale=scale, enable_gqa=True
        )[0]


def _forward(
    query: Any, key: Any, value: Any, bias: Any = None, dropout: float = 0, is_causal: bool = False, scale: Any = None
) -> Any:
    seed = torch.randint(1 << 31, (), device=query.device)
    output = _attend(int(seed), dropout, is_causal, scale, *_to("cpu", (query, key, value, bias)))
    output = output.transpose(1, 2).contiguous().transpose(1, 2).to(query.device)  # as CUDA's kernels lay it out
    return output, query.new_zeros(query.shape[:-1], dtype=torch.float), None, None, 0, 0, seed, None, None


def _backward(gradient: Any, query: Any, key: Any, value: Any, bias: Any, wanted: Any, *rest: Any, **k: Any) -> Any:
    *_, dropout, is_causal, seed, _ = rest
    inputs = [tensor for tensor in (query, key, value, bias) if tensor is not None]
    attend = functools.partial(_attend, int(seed), dropout, is_causal, k.get("scale"))
    on_host = _to("cpu", (tuple(inputs), gradient))
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):  # off inside a kernel
        found = torch.autograd.functional.vjp(attend, *on_host, strict=True)[1]
    pairs = zip(inputs, found, wanted, strict=False)
    return (*(torch.empty_like(like).copy_(part) if is_wanted else None for like, part, is_wanted in pairs), None)[:4]
