"""FSDP1 materializes a meta model module by module, which gives each holder of a tied tensor its own.

The tie is lost, and ranks that started on meta broadcast a longer list of tensors than rank 0. The patch ties them
again before the broadcast. That replaces accelerate's own attempt, which knows only transformers' tied keys and fails
on a `param_init_fn` that returns nothing. Delete the patch when torch keeps ties.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.ties import find_ties, restore_ties
from fsdp_compat.fsdp.broadcasts import is_sent
from fsdp_compat.fsdp.targets import FSDP1_INIT

SUCCESSOR = "_fsdp_compat_materialized"


def materialize(original: Original, root_module: Any, *args: Any, **kwargs: Any) -> Any:
    ties = find_ties(root_module, buffers=True)
    buffers = [
        (m._buffers, name, old) for m in root_module.modules() for name, old in m._buffers.items() if old is not None
    ]
    result = original(root_module, *args, **kwargs)
    if ties:
        came_apart = any(len({id(holder.tensor) for holder in tie}) > 1 for tie in ties)
        (announce if came_apart else note)(PATCH.id, "tied tensors are tied again after meta init")
        restore_ties(ties)
    # Units may share a buffer, and rank 0 sends it only with the first of them.
    for table, name, old in buffers:
        earlier = getattr(old, SUCCESSOR, old)
        if is_sent(earlier):
            table[name] = earlier
        elif table.get(name) is not old:
            setattr(old, SUCCESSOR, table.get(name))
    return result


def keep_init_fn(original: Original, param_init_fn: Any, *args: Any, **kwargs: Any) -> Any:
    return param_init_fn


PATCH = Patch(
    id="tied-meta-init",
    fixes="tied parameters stay one tensor when ranks start on the meta device",
    symptom="FSDP(..., sync_module_states=True) hangs in a broadcast, or the head is no longer tied to the embedding",
    signatures=(r"in _sync_module_params_and_buffers",),
    kind=Kind.REPAIR,
    harm=Harm.HANG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1_INIT, "_materialize_with_param_init_fn", materialize),
        Wrap(FSDP1_INIT, "_materialize_meta_module", materialize),
        Wrap("accelerate.utils.fsdp_utils", "ensure_weights_retied", keep_init_fn, optional=True),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/143181",
)
