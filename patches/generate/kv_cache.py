"""transformers' KV cache, which FSDP takes for a container."""

import sys
from typing import Any

from fsdp_compat.engine.library_types import DType
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.frozen_units import HAS_FROZEN_UNITS, Freezing
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import is_frozen
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_STATE
from fsdp_compat.fsdp.tensors import leaves


def is_cache(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def hook_outputs(original: Original, register_hook: Any, outputs: Any, /) -> Any:
    values = leaves(outputs)
    if not any(map(is_cache, values)):
        return original(register_hook, outputs)
    note(AS_DATACLASS.id, "FSDP leaves the KV cache as it is")
    original(register_hook, [value for value in values if not is_cache(value)])  # hooks each tensor in place
    return outputs


def cast_inputs(original: Original, dtype: DType, /, *args: Any, **kwargs: Any) -> Any:
    inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
    (cast,), _ = original(dtype, {key: value for key, value in inputs.items() if not is_cache(value)})
    inputs |= cast
    return tuple(inputs[position] for position in range(len(args))), {name: inputs[name] for name in kwargs}


AS_DATACLASS = Patch(
    id="cache-dataclass",
    fixes="FSDP1 does not swap the KV cache for an empty one",
    symptom="past_key_values comes back empty under FSDP1, or the next token ignores the prompt",
    cause="""
        Before transformers 4.44 a KV cache is a dataclass with no fields, and FSDP1 rebuilds each dataclass that it
        meets. So it swaps the cache for an empty one, both when it casts a unit's inputs and when it hooks a unit's
        outputs. The patch keeps the cache out of its sight. Delete it when transformers 4.43 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(fixed="4.44.0")},
    targets=(
        Wrap(FSDP1_RUNTIME, "_apply_to_tensors", hook_outputs, only_here=True),
        Wrap(FSDP1_RUNTIME, "_cast_forward_inputs", cast_inputs, only_here=True),
    ),
)


def is_opaque(value: Any) -> bool:
    if not is_cache(value):
        return False
    if type(value) in sys.modules["torch.utils._pytree"].SUPPORTED_NODES:
        note(AS_PYTREE.id, "FSDP treats the KV cache as one opaque value")
    return True


def register_reshard_hook(original: Original, state: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    if handle and is_frozen(handle):  # the inputs are read only to find tensors to wait for
        args, kwargs = tuple(value for value in leaves((args, kwargs)) if not is_opaque(value)), {}
    return original(state, handle, args, kwargs)


def stop_at_caches(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{"is_leaf": is_opaque, **kwargs})


AS_PYTREE = Patch(
    id="cache-pytree",
    fixes="the KV cache keeps no frozen layer gathered, and comes back filled",
    symptom="LoRA under FSDP1 runs out of memory unless use_cache=False; under FSDP2 the returned cache is wrong",
    cause="""
        transformers 4.50 to 4.55 registers DynamicCache as a pytree, and later versions do so on the first export.
        FSDP then looks inside the cache. FSDP1 waits for the gradients of earlier layers' keys before it frees a
        frozen layer. FSDP2 rebuilds a layer's inputs, so each layer fills its own copy. The patch makes a cache a
        leaf for FSDP alone; for everyone else, torch.export included, it stays a pytree. Delete it when FSDP no
        longer walks inputs as pytrees.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.50.0"), "torch": Range()},
    targets=(
        Wrap(
            FSDP1_RUNTIME, "_register_post_backward_reshard_only_hook", register_reshard_hook, demand=HAS_FROZEN_UNITS
        ),
        *events.each_model(Freezing),
        # Newer FSDP2 has walkers of its own, which never enter a cache.
        *(
            Wrap(module, name, stop_at_caches, optional=True, only_here=True)
            for module in (FSDP2_GROUP, FSDP2_STATE)
            for name in ("tree_flatten", "tree_map")
        ),
    ),
    upstream="https://github.com/huggingface/transformers/issues/39795",
)
