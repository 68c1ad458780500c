"""accelerate turns `mixed_precision="bf16"` into an FSDP1 policy that casts every buffer as well.

One process leaves buffers alone. Rounded rotary frequencies put far positions off by whole radians. The patch keeps
each buffer's dtype, unless the buffer must match the cast weights or activations. A `buffer_dtype` that the user wrote
stands, with a warning if it rounds frequencies. Delete this patch when accelerate's default leaves buffers alone.
"""

from collections.abc import Iterator
from typing import Any

from fsdp_compat.problems import note, warn_once
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap

_IMPLIED = "_fsdp_compat_implied"


def set_mixed_precision(original: Original, plugin: Any, *args: Any, **kwargs: Any) -> None:
    before = plugin.mixed_precision_policy
    original(plugin, *args, **kwargs)
    policy = plugin.mixed_precision_policy
    if policy is not before and not isinstance(before, dict) and hasattr(policy, "buffer_dtype"):
        setattr(policy, _IMPLIED, True)


def buffers_and_dtypes(original: Original, state: Any, root: Any) -> Any:
    buffers, dtypes = original(state, root)
    rounded = {id(buffer) for buffer, dtype in zip(buffers, dtypes, strict=True) if is_rounded(buffer, dtype)}
    if not rounded:
        return buffers, dtypes
    if not getattr(state.mixed_precision, _IMPLIED, False):
        if any("inv_freq" in name and id(buffer) in rounded for name, buffer in root.named_buffers()):
            warn_once(
                "the mixed precision policy's buffer_dtype rounds the rotary frequencies, which makes far positions "
                "wrong. Set buffer_dtype=torch.float32."
            )
        return buffers, dtypes
    kept = rounded - set(map(id, must_match_the_weights(root)))
    if kept:
        note(PATCH.id, "buffers keep their dtype under mixed precision")
    pairs = zip(buffers, dtypes, strict=True)
    return buffers, [buffer.dtype if id(buffer) in kept else dtype for buffer, dtype in pairs]


def is_rounded(buffer: Any, dtype: Any) -> bool:
    return dtype is not None and buffer.is_floating_point() and dtype.itemsize < buffer.element_size()


def must_match_the_weights(root: Any) -> Iterator[Any]:
    from torch.nn.modules.batchnorm import _NormBase

    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Masks and position tables are added to the activations, also where generation runs outside autocast.
            is_table = buffer.dim() > 1 and name in module._non_persistent_buffers_set and "freq" not in name
            if is_table or (isinstance(module, _NormBase) and module.affine):
                yield buffer


PATCH = Patch(
    id="buffer-precision",
    fixes="FSDP1's mixed precision leaves rotary frequencies and other buffers in fp32",
    symptom="With bf16=True under FSDP1, inv_freq becomes bfloat16 and the loss on long sequences is worse",
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_mixed_precision", set_mixed_precision),
        Wrap("torch.distributed.fsdp._runtime_utils", "_get_buffers_and_dtypes_for_computation", buffers_and_dtypes),
    ),
)
