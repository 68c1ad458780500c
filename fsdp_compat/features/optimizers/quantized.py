"""The state of bitsandbytes' and torchao's optimizers, which is scaled by blocks of one rank's shard.

A checkpoint holds it as plain moments, so that it resumes on any number of ranks. On the same number nothing is lost.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.engine.messages import note
from fsdp_compat.features.optimizers.kinds import is_torchao, updating_class
from fsdp_compat.fsdp.optimizers import bare_step, held_by, stand_in, take_settings
from fsdp_compat.fsdp.tensors import is_dtensor, like_shard, local_part

ID = "quantized-optimizers"
_BLOCKS = 256, 2048  # bitsandbytes' own, from 0.44 on and before


def plan_local_step(optimizer: Optimizer) -> Callable[[], object] | None:
    return functools.partial(_local_step, optimizer) if any(map(is_dtensor, held_by(optimizer))) else None


def decoded(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """Each moment is a function that makes it, in fp32 and sharded as the parameter is."""
    note(ID, "quantized state is saved as plain moments")
    state, plain = optimizer.state.get(parameter, {}), {}
    for key, value in state.items():
        if is_torchao(optimizer) and key != "step":
            plain[key] = functools.partial(_decode_torchao, value, parameter)
        elif key.startswith("state"):
            plain |= {
                name: functools.partial(_decode, *plane, parameter) for name, plane in _planes(state, key, parameter)
            }
        elif not key.startswith(("qmap", "absmax")):
            plain[key] = value
    return plain


def encode(optimizer: Optimizer, parameter: Tensor, plain: dict[str, Any]) -> None:
    """Make the parameter's state from what `decoded` gave."""
    note(ID, "saved moments are quantized again")
    state = optimizer.state[parameter]
    if is_torchao(optimizer):
        for key in plain.keys() - {"step"}:
            state[key] = optimizer._new_buffer(parameter, key == "exp_avg")
            target, values = local_part(state[key]), local_part(plain[key])
            if getattr(target, "signed", False):
                values = _with_true_extremes(values.view(-1, target.block_size), target.qmap).view(values.shape)
            target.copy_(values)
    else:
        _start_state(optimizer, parameter)
        for key in [key for key in state if key.startswith("state")]:
            for name, (codes, levels, scales) in _planes(state, key, parameter):
                _encode(local_part(plain[name]).flatten(), codes, levels, scales)
    state["step"] = plain["step"]


def _local_step(optimizer: Optimizer) -> None:
    """bitsandbytes' kernels take addresses, which a DTensor has not."""
    note(ID, "the optimizer steps on this rank's shards, as plain tensors")
    if not optimizer.initialized:
        optimizer.check_overrides()
    local = _on_shards(optimizer)
    bare_step(updating_class(optimizer), local)
    take_settings(optimizer, local)


def _on_shards(optimizer: Optimizer) -> Any:
    shards = {}
    for parameter in held_by(optimizer):
        shards[parameter] = shard = local_part(parameter).detach()
        if parameter.grad is not None and shard.numel():
            shard.grad = local_part(parameter.grad)
    local = stand_in(optimizer, shards)
    local.state.update({shard: optimizer.state[p] for p, shard in shards.items() if shard.grad is not None})
    return local


def _start_state(optimizer: Optimizer, parameter: Tensor) -> None:
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.initialized = True
    shard = local_part(parameter).detach()
    for number, group in enumerate(optimizer.param_groups):
        for position in (at for at, held in enumerate(group["params"]) if held is parameter):
            optimizer.state[shard] = optimizer.state[parameter]
            optimizer.init_state(group, shard, number, position)
            del optimizer.state[shard]


def _planes(state: dict[str, Any], key: str, parameter: Tensor) -> list[tuple[str, tuple[Any, Any, Any]]]:
    """List a moment's codes, levels and scales, by name. AdEMAMix stacks two moments in one tensor."""
    count = len(state[key]) if state[key].dim() > parameter.dim() else 1
    levels, scales = state.get(key.replace("state", "qmap")), state.get(key.replace("state", "absmax"))
    return [
        (f"{key}_{at}" if count > 1 else key, (codes, levels, None if scales is None else scales.view(count, -1)[at]))
        for at, codes in enumerate(state[key].view(count, -1))
    ]


def _decode(codes: Any, levels: Any, scales: Any, parameter: Tensor) -> Any:
    if codes.dtype == torch.uint8:
        codes = levels[codes.int()] * scales.repeat_interleave(_block_size(codes, scales))[: len(codes)]
    return like_shard(codes, parameter)


def _decode_torchao(moment: Any, parameter: Tensor) -> Any:
    local = local_part(moment)
    return like_shard(local.float() if type(local) is torch.Tensor else local.dequantize().float(), parameter)


def _encode(values: Any, codes: Any, levels: Any, scales: Any) -> None:
    if codes.dtype != torch.uint8:
        codes.copy_(values)
        return
    size = _block_size(codes, scales)
    blocks = _with_true_extremes(torch.nn.functional.pad(values, (0, -len(values) % size)).view(-1, size), levels)
    scales.copy_(blocks.abs().amax(1))
    scaled = (blocks / scales.clamp(min=torch.finfo().tiny)[:, None]).flatten()[: len(values)]
    codes.copy_(torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2))


def _block_size(codes: Any, scales: Any) -> int:
    for size in _BLOCKS:
        if scales is not None and len(scales) == -(-len(codes) // size):
            return size
    raise FsdpCompatError(
        f"This optimizer's 8-bit state is not scaled by blocks of {' or '.join(map(str, _BLOCKS))}, so a checkpoint "
        "cannot hold it. Leave block_wise at True, or use a 32-bit optimizer."
    )


def _with_true_extremes(blocks: Any, levels: Any) -> Any:
    """The lowest level lies above -1, so a block's most negative value has come out smaller than its scale."""
    lowest = blocks.amin(1, keepdim=True)
    restored = lowest / -levels[0].clamp(max=-0.5)
    return torch.where((blocks == lowest) & (lowest < 0) & (-restored > blocks.amax(1, keepdim=True)), restored, blocks)
