"""accelerate's `init_empty_weights` and torch's `to_empty` untie a model before FSDP1 sees it.

Rank 0, which loaded the weights, still has its ties, so with `sync_module_states=True` the ranks broadcast different
lists of tensors. The patch gives every rank rank 0's ties first. Delete it when FSDP1 syncs ties along with values.
"""

import contextvars
import copy
import inspect
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.ties import Holder, find_ties, restore_ties
from fsdp_compat.fsdp.broadcasts import sync_groups
from fsdp_compat.fsdp.devices import serves_host
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_INIT

# The outermost wrapper under construction, with its arguments. Auto wrap builds the others inside it.
outermost: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("outermost", default=None)


def init(original: Original, *args: Any, **kwargs: Any) -> None:
    if outermost.get() is not None:
        return original(*args, **kwargs)
    token = outermost.set(inspect.signature(original).bind(*args, **kwargs).arguments)
    try:
        return original(*args, **kwargs)
    finally:
        outermost.reset(token)


def init_process_groups(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    """The one moment at which the wrapper knows its groups and has not yet chosen its units."""
    result = original(state, *args, **kwargs)
    call = outermost.get() or {}
    if call and call["self"] is state and call.get("sync_module_states"):
        model = call["module"]
        paths = [[holder.path for holder in tie] for tie in find_ties(model, buffers=True)]
        for group in sync_groups(state):
            paths = from_first_rank(paths, group, compute_device(model, call.get("device_id")))
        adopt(model, paths)
    return result


def compute_device(model: Any, device_id: Any) -> Any:
    """Where FSDP's own broadcast will run. None is the current device."""
    import torch

    if device_id is not None:
        return torch.device(device_id)
    return next((p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")), None)


def from_first_rank(value: Any, group: Any, device: Any) -> Any:
    import torch.distributed as dist

    box, device = [value], None if serves_host(group) else device  # the ranks' models may be on unlike devices
    dist.broadcast_object_list(box, src=dist.get_process_group_ranks(group)[0], group=group, device=device)
    return box[0]


def adopt(model: Any, paths: list[list[str]]) -> None:
    tie_of = {path: names[0] for names in paths for path in names}
    for first, *others in find_ties(model, buffers=True):  # `to` on rank 0 alone takes shared buffers apart there
        for holder in others:
            if tie_of.get(holder.path, holder.path) != tie_of.get(first.path, first.path):
                holder.set(copy.deepcopy(holder.tensor))
    modules = dict(model.named_modules(remove_duplicate=False)) if paths else {}
    for names in paths:
        places = [(name, *name.rpartition(".")[::2]) for name in names]
        tie = [Holder(name, modules[parent], leaf) for name, parent, leaf in places if parent in modules]
        if len({id(holder.tensor) for holder in tie}) > 1:
            note(PATCH.id, "every rank takes rank 0's ties")
            restore_ties([tie])


PATCH = Patch(
    id="ties-from-rank-zero",
    fixes="ranks built with init_empty_weights or to_empty get rank 0's ties",
    symptom="FSDP(..., sync_module_states=True) hangs in a broadcast when the other ranks use init_empty_weights",
    signatures=(r"in _sync_module_params_and_buffers",),
    needs=("tied-meta-init",),
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1, "FullyShardedDataParallel.__init__", init, arguments=("module", "device_id", "sync_module_states")),
        Wrap(FSDP1_INIT, "_init_process_group_state", init_process_groups),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/143181",
    collective="one small broadcast when a model is wrapped with sync_module_states=True",
)
