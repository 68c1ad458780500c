"""accelerate turns `mixed_precision="bf16"` into an FSDP1 policy that casts every buffer as well.

One process leaves buffers alone. Rounded rotary frequencies put far positions off by whole radians. Here a vector keeps
its dtype if the cast would change its values, and an operation that then refuses it beside 16-bit tensors gets one
dtype. A table, which in fp32 would widen the activations, is still cast. A `buffer_dtype` that the user wrote
stands, with a warning if it rounds frequencies. Delete this patch when accelerate's default leaves buffers alone.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.precision import passes
from fsdp_compat.fsdp import compiling, events
from fsdp_compat.fsdp.states import UnitState
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME

_IMPLIED, _MIXES = "_fsdp_compat_implied", "_fsdp_compat_has_wide_buffers"


def set_mixed_precision(original: Original, plugin: Any, *args: Any, **kwargs: Any) -> None:
    before = plugin.mixed_precision_policy
    original(plugin, *args, **kwargs)
    policy = plugin.mixed_precision_policy
    if policy is not before and not isinstance(before, dict) and hasattr(policy, "buffer_dtype"):
        setattr(policy, _IMPLIED, True)


def buffers_and_dtypes(original: Original, state: Any, root_module: Any) -> Any:
    buffers, dtypes = original(state, root_module)
    rounded = {id(buffer) for buffer, dtype in zip(buffers, dtypes, strict=True) if is_rounded(buffer, dtype)}
    kept = [
        (module, name, buffer)
        for module in (root_module.modules() if rounded else ())
        for name, buffer in module._buffers.items()
        if id(buffer) in rounded and may_stay_wide(module, name)
    ]
    if not (rounded := {id(buffer) for *_, buffer in kept}):
        return buffers, dtypes
    if not getattr(state.mixed_precision, _IMPLIED, False):
        if found := next((name for module, name, buffer in kept if buffer.dim() and is_constant(module, name)), None):
            warn_once(
                f"the mixed precision policy's buffer_dtype rounds {found}. Rounded rotary frequencies make far "
                "positions wrong. Set buffer_dtype=torch.float32."
            )
        return buffers, dtypes
    announce(PATCH.id, f"mixed precision does not round the buffer {kept[0][1]}")
    vars(state)[_MIXES] = not all(is_constant(module, name) for module, name, _ in kept)
    pairs = zip(buffers, dtypes, strict=True)
    return buffers, [buffer.dtype if id(buffer) in rounded else dtype for buffer, dtype in pairs]


def forward_begun(root: UnitState, *_: Any) -> None:
    if vars(root).get(_MIXES) and not compiling.has_been_asked():
        passes.mend(root)


def is_constant(module: Any, name: str) -> bool:
    """transformers' own frequencies and scales, which its code casts wherever they meet an activation."""
    is_unsaved = name in module._non_persistent_buffers_set
    return type(module).__module__.startswith("transformers.") and is_unsaved


def may_stay_wide(module: Any, name: str) -> bool:
    """Not the statistics of the libraries' norms, which would widen the activations. Compiled code gets no help."""
    if name in module._non_persistent_buffers_set:
        return True
    is_of_library = type(module).__module__.startswith(("torch.", "torchvision.", "transformers.", "timm."))
    is_norm = is_of_library and len(module._buffers) > 1 and not module._modules
    return not is_norm and not compiling.has_been_asked()


def is_rounded(buffer: Any, dtype: Any) -> bool:
    """Not the zeros or ones that running statistics start from."""
    narrows = dtype is not None and buffer.is_floating_point() and dtype.itemsize < buffer.element_size()
    is_vector = buffer.dim() <= 1 and not buffer.is_sparse and not buffer.is_meta
    return narrows and is_vector and not buffer.equal(buffer.to(dtype).to(buffer.dtype))


PATCH = Patch(
    id="buffer-precision",
    fixes="FSDP1's mixed precision rounds no vector among the buffers, such as rotary frequencies or a noise schedule",
    symptom="With bf16=True under FSDP1, inv_freq becomes bfloat16 and the loss on long sequences is worse",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    upstream="https://github.com/huggingface/accelerate/pull/2544",
    targets=(
        Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_mixed_precision", set_mixed_precision),
        Wrap(FSDP1_RUNTIME, "_get_buffers_and_dtypes_for_computation", buffers_and_dtypes),
        *events.forward_begun(forward_begun, only=1),
        *passes.targets(),
    ),
)
