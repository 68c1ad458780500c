"""Picks the float inputs that mixed precision must not round. Images, audio and embeddings are left to FSDP's cast.

Autocast would round those in the first layer anyway, and in fp32 they could widen every activation after it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fsdp_compat.fsdp.units import bare, is_fsdp2

_EXACT, _GUARDED = "_fsdp_compat_exact", "_fsdp_compat_norms_cast"
_NAMES = re.compile(r"label|target|time|sigma|noise_level|coord|logp|advantage|reward|return|weight", re.IGNORECASE)
_WANTS_PRECISION = {"sin", "cos"}


def mark(model: Any, args: Any, kwargs: Any) -> bool:
    """Is there any such input?"""
    import torch

    code = getattr(type(bare(model)).forward, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    positional = {names[at] if at < len(names) else at: value for at, value in enumerate(args)}
    widest = 2 if code and not _is_from_transformers(model) and _WANTS_PRECISION & {*code.co_names} else 1
    found = False
    for name, tensor in _tensors(positional | kwargs, ""):
        # Some models take their dtype from a mask, and the token count has a patch of its own.
        if tensor.dtype is torch.float32 and not name.endswith(("mask", "num_items_in_batch")):
            is_small = tensor.dim() <= widest or tensor.shape[1:] == (1,)
            if _NAMES.search(name) or (is_small and not _has_float_buffers(model)):
                vars(tensor)[_EXACT] = found = True
    if found and _GUARDED not in vars(model):
        vars(model)[_GUARDED] = True
        _guard_norms(model)
    return found


def is_marked(tensor: Any) -> bool:
    return getattr(tensor, _EXACT, False)


def is_made_for_half_precision(model: Any) -> bool:
    """transformers' models cast what they compute in fp32 themselves, and autocast would only cost them memory."""
    is_prefixed = getattr(getattr(model, "active_peft_config", None), "peft_type", None) == "PREFIX_TUNING"
    if is_prefixed and is_fsdp2(model.get_input_embeddings()):  # peft casts the prefix to the dtype of that shard
        return False
    return any(map(_is_from_transformers, model.modules()))


def _has_float_buffers(model: Any) -> bool:
    """An input of unknown purpose may meet them in `lerp_` or `batch_norm`, which want one dtype."""
    return any(buffer.is_floating_point() for buffer in model.buffers())


def _is_from_transformers(module: Any) -> bool:
    return type(bare(module)).forward.__module__.startswith(("transformers.", "peft."))


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "is_floating_point"):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}")


def _guard_norms(model: Any) -> None:
    """Autocast leaves these alone on some devices, and they refuse an fp32 input beside a 16-bit weight."""
    from torch import nn

    for module in model.modules():
        if isinstance(
            module, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.PReLU
        ):
            module.register_forward_pre_hook(_cast_to_weight)


def _cast_to_weight(norm: Any, inputs: Any) -> Any:
    weight = norm.weight
    is_wider = weight is not None and inputs and inputs[0].element_size() > weight.element_size()
    return (inputs[0].to(weight.dtype), *inputs[1:]) if is_wider else None
