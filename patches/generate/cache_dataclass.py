"""Before transformers 4.44 a KV cache is a dataclass with no fields, and FSDP1 rebuilds each dataclass that it meets.

So it swaps the cache for an empty one, both when it casts a unit's inputs and when it hooks a unit's outputs. The patch
keeps the cache out of its sight. Delete it when transformers 4.43 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.caches import is_cache, without
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME


def hook_outputs(original: Original, register_hook: Any, outputs: Any, /) -> Any:
    caches: list[Any] = []

    def set_aside(value: Any) -> bool:
        caches.extend(filter(is_cache, [value]))
        return is_cache(value)

    others = without(outputs, set_aside)
    if not caches:
        return original(register_hook, outputs)
    note(PATCH.id, "FSDP leaves the KV cache as it is")
    original(register_hook, others)  # hooks each tensor in place
    return outputs


def cast_inputs(original: Original, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
    (cast,), _ = original(dtype, {key: value for key, value in inputs.items() if not is_cache(value)})
    inputs |= cast
    return tuple(inputs[position] for position in range(len(args))), {name: inputs[name] for name in kwargs}


PATCH = Patch(
    id="cache-dataclass",
    fixes="FSDP1 does not swap the KV cache for an empty one",
    symptom="past_key_values comes back empty under FSDP1, or the next token ignores the prompt",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(fixed="4.44.0")},
    targets=(
        Wrap(FSDP1_RUNTIME, "_apply_to_tensors", hook_outputs, only_here=True),
        Wrap(FSDP1_RUNTIME, "_cast_forward_inputs", cast_inputs, only_here=True),
    ),
)
