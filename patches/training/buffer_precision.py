"""accelerate turns `mixed_precision="bf16"` into an FSDP1 policy that casts every buffer as well.

One process leaves buffers alone. Rounded rotary frequencies put far positions off by whole radians. The patch keeps
the dtype of frequencies and noise schedules. Other buffers are still cast, since they may meet the cast weights and
inputs in operations that want one dtype. A `buffer_dtype` that the user wrote stands, with a warning if it rounds
frequencies. Delete this patch when accelerate's default leaves buffers alone.
"""

import re
from typing import Any

from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME

_IMPLIED = "_fsdp_compat_implied"
_NEEDS_FP32 = re.compile(r"freq|theta|timescale|slopes|alibi|alphas|betas|sigmas|posterior_")


def set_mixed_precision(original: Original, plugin: Any, *args: Any, **kwargs: Any) -> None:
    before = plugin.mixed_precision_policy
    original(plugin, *args, **kwargs)
    policy = plugin.mixed_precision_policy
    if policy is not before and not isinstance(before, dict) and hasattr(policy, "buffer_dtype"):
        setattr(policy, _IMPLIED, True)


def buffers_and_dtypes(original: Original, state: Any, root_module: Any) -> Any:
    buffers, dtypes = original(state, root_module)
    rounded = {id(buffer) for buffer, dtype in zip(buffers, dtypes, strict=True) if is_rounded(buffer, dtype)}
    if not rounded:
        return buffers, dtypes
    if not getattr(state.mixed_precision, _IMPLIED, False):
        if any("inv_freq" in name and id(buffer) in rounded for name, buffer in root_module.named_buffers()):
            warn_once(
                "the mixed precision policy's buffer_dtype rounds the rotary frequencies, which makes far positions "
                "wrong. Set buffer_dtype=torch.float32."
            )
        return buffers, dtypes
    named = {id(buffer): name.rpartition(".")[2] for name, buffer in root_module.named_buffers()}
    kept = {key: name for key, name in named.items() if key in rounded and _NEEDS_FP32.search(name)}
    if kept:
        announce(PATCH.id, f"mixed precision does not round the buffer {next(iter(kept.values()))}")
    pairs = zip(buffers, dtypes, strict=True)
    return buffers, [buffer.dtype if id(buffer) in kept else dtype for buffer, dtype in pairs]


def is_rounded(buffer: Any, dtype: Any) -> bool:
    """Not the zeros or ones that running statistics start from."""
    narrows = dtype is not None and buffer.is_floating_point() and dtype.itemsize < buffer.element_size()
    return narrows and not buffer.is_meta and not buffer.equal(buffer.to(dtype).to(buffer.dtype))


PATCH = Patch(
    id="buffer-precision",
    fixes="FSDP1's mixed precision leaves rotary frequencies and noise schedules in fp32",
    symptom="With bf16=True under FSDP1, inv_freq becomes bfloat16 and the loss on long sequences is worse",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    upstream="https://github.com/huggingface/accelerate/pull/2544",
    targets=(
        Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_mixed_precision", set_mixed_precision),
        Wrap(FSDP1_RUNTIME, "_get_buffers_and_dtypes_for_computation", buffers_and_dtypes),
    ),
)
