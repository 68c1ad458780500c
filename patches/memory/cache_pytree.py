"""transformers 4.50 to 4.55 registers DynamicCache as a pytree, and later versions do so on the first export.

FSDP then looks inside the cache. FSDP1 waits for the gradients of earlier layers' keys before it frees a frozen layer.
FSDP2 rebuilds a layer's inputs, so each layer fills its own copy. The patch makes a cache a leaf for FSDP alone; for
everyone else, torch.export included, it stays a pytree. Delete it when FSDP no longer walks inputs as pytrees.
"""

import sys
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features import caches
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_STATE


def is_cache(value: Any) -> bool:
    if not caches.is_cache(value):
        return False
    if type(value) in sys.modules["torch.utils._pytree"].SUPPORTED_NODES:
        note(PATCH.id, "FSDP treats the KV cache as one opaque value")
    return True


def register_reshard_hook(original: Original, state: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    if handle and not handle.flat_param.requires_grad:  # the inputs are read only to find tensors to wait for
        args, kwargs = tuple(caches.without(args, is_cache)), caches.without(kwargs, is_cache)
    return original(state, handle, args, kwargs)


def stop_at_caches(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{"is_leaf": is_cache, **kwargs})


PATCH = Patch(
    id="cache-pytree",
    fixes="the KV cache keeps no frozen layer gathered, and comes back filled",
    symptom="LoRA under FSDP1 runs out of memory unless use_cache=False; under FSDP2 the returned cache is wrong",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.50.0"), "torch": Range()},
    targets=(
        Wrap(FSDP1_RUNTIME, "_register_post_backward_reshard_only_hook", register_reshard_hook),
        # Newer FSDP2 has walkers of its own, which never enter a cache.
        *(
            Wrap(module, name, stop_at_caches, optional=True, only_here=True)
            for module in (FSDP2_GROUP, FSDP2_STATE)
            for name in ("tree_flatten", "tree_map")
        ),
    ),
    upstream="https://github.com/huggingface/transformers/issues/39795",
)
