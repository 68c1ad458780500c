"""FSDP1's `sync_module_states`, which sends rank 0's weights to ranks that start without any."""

import contextvars
import copy
import inspect
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, is_announced, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import broadcasts
from fsdp_compat.fsdp.broadcasts import is_ignored, is_sent, sync_groups
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_INIT
from fsdp_compat.fsdp.tensor_table import SWAPS, TensorTable
from fsdp_compat.fsdp.weights.module_tree import ModuleTree, Tie, put_tensor, restore_tie, tensor_at
from fsdp_compat.ranks.agreement import from_every_rank, from_first_rank

_owes_replicas: contextvars.ContextVar[bool] = contextvars.ContextVar("owes_replicas", default=False)
_sent_to_replicas = TensorTable()


def init_from_module(
    original: Original,
    state: Any,
    fully_sharded_module: Module,
    device_id: Any,
    param_init_fn: Any,
    sync_module_states: bool,
) -> Any:
    token = _owes_replicas.set(sync_module_states and "HYBRID" in state.sharding_strategy.name)
    try:
        return original(state, fully_sharded_module, device_id, param_init_fn, sync_module_states)
    finally:
        _owes_replicas.reset(token)


def init_from_params(original: Original, state: Any, params: list[Any], fully_sharded_module: Module) -> Any:
    """It runs after torch's own broadcasts, while the parameters are still whole."""
    if _owes_replicas.get():
        replicas = broadcasts.sync_groups(state)[0]
        for buffer in fully_sharded_module.buffers():
            broadcasts.mark_sent(buffer, _sent_to_replicas.get(buffer, False))
            _sent_to_replicas.set(buffer, True)
        unsent = [] if broadcasts.reaches_replicas() else params
        tensors = [*unsent, *(buffer for buffer in fully_sharded_module.buffers() if not broadcasts.is_sent(buffer))]
        before = [] if is_announced(HYBRID_SYNC.id) else [(tensor, tensor.detach().clone()) for tensor in tensors]
        if tensors:
            note(HYBRID_SYNC.id, "sync_module_states reaches the other replicas")
        broadcasts.send(fully_sharded_module, unsent, replicas)
        has_changed = not all(old.equal(new) for new, old in before)
        if before and any(from_every_rank(has_changed, replicas, state.compute_device)):
            announce(HYBRID_SYNC.id, "sync_module_states gives rank 0's buffers and weights to the other replicas too")
    return original(state, params, fully_sharded_module)


HYBRID_SYNC = Patch(
    id="hybrid-sync",
    fixes="sync_module_states reaches every replica under hybrid sharding",
    symptom="HYBRID_SHARD with RAM-efficient loading gives NaN or a worse loss than FULL_SHARD",
    cause="""
        Under hybrid sharding, `sync_module_states=True` does not reach the other replicas in full. torch 2.1
        broadcasts only within each replica. Later releases add a broadcast across replicas, but it skips the buffers,
        which the first broadcast has marked as done. Ranks that started on meta then train with uninitialized rotary
        frequencies. The patch sends what was left out. Delete it when torch 2.11 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range(fixed="2.12.0")},
    targets=(
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),
        Wrap(FSDP1_INIT, "_init_param_handle_from_params", init_from_params),
        SWAPS,
    ),
    upstream="https://github.com/pytorch/pytorch/pull/178569",
    collective="with hybrid sync_module_states, one broadcast and one exchange of a flag for each unit with buffers",
)


_successors = TensorTable()  # for each meta buffer, the one that was made in its place


def materialize(original: Original, root_module: Module, *args: Any, **kwargs: Any) -> Any:
    tree = ModuleTree(root_module)
    ties = tree.ties(buffers=True)
    buffers = [(m._buffers, name, old) for m in tree.places for name, old in m._buffers.items() if old is not None]
    result = original(root_module, *args, **kwargs)
    if ties:
        came_apart = any(map(is_apart, ties))
        say = announce if came_apart else note
        say(TIED_META_INIT.id, "tied tensors are tied again after meta init")
        for tie in ties:
            restore_tie(tie)
    # Units may share a buffer, and rank 0 sends it only with the first of them.
    for table, name, old in buffers:
        earlier = _successors.get(old, old)
        if is_sent(earlier):
            table[name] = earlier
        elif table.get(name) is not old:
            _successors.set(old, table.get(name))
    return result


def is_apart(tie: Tie) -> bool:
    return len({id(tensor_at(holder)) for holder in tie}) > 1


def keep_init_fn(original: Original, param_init_fn: Any, *args: Any, **kwargs: Any) -> Any:
    return param_init_fn


TIED_META_INIT = Patch(
    id="tied-meta-init",
    fixes="tied parameters stay one tensor when ranks start on the meta device",
    symptom="FSDP(..., sync_module_states=True) hangs in a broadcast, or the head is no longer tied to the embedding",
    signatures=(r"in _sync_module_params_and_buffers",),
    cause="""
        FSDP1 materializes a meta model module by module, which gives each holder of a tied tensor its own. The tie is
        lost, and ranks that started on meta broadcast a longer list of tensors than rank 0. The patch ties them again
        before the broadcast. That replaces accelerate's own attempt, which knows only transformers' tied keys and
        fails on a `param_init_fn` that returns nothing. Delete the patch when torch keeps ties.
    """,
    kind=Kind.REPAIR,
    harm=Harm.HANG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1_INIT, "_materialize_with_param_init_fn", materialize),
        Wrap(FSDP1_INIT, "_materialize_meta_module", materialize),
        Wrap("accelerate.utils.fsdp_utils", "ensure_weights_retied", keep_init_fn, optional=True),
        SWAPS,
    ),
    upstream="https://github.com/pytorch/pytorch/issues/143181",
)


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
    """This is the one moment at which the wrapper knows its groups and has not yet chosen its units."""
    result = original(state, *args, **kwargs)
    call = outermost.get() or {}
    if call and call["self"] is state and call.get("sync_module_states"):
        tree = ModuleTree(call["module"])
        ties = tree.ties(buffers=True)
        paths = [list(map(tree.name, tie)) for tie in ties]
        for group in sync_groups(state):
            paths = from_first_rank(paths, group, compute_device(tree.root, call.get("device_id")))
        adopt(state, tree, ties, paths)
    return result


def compute_device(model: Module, device_id: Any) -> Any:
    """Return where FSDP's own broadcast will run. None is the current device."""
    import torch

    if device_id is not None:
        return torch.device(device_id)
    return next((p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")), None)


def adopt(state: Any, tree: ModuleTree, own_ties: list[Tie], paths: list[list[str]]) -> None:
    tie_of = {path: names[0] for names in paths for path in names}
    for tie in own_ties:  # `to` on rank 0 alone takes shared buffers apart there
        first, *others = (tie_of.get(path, path) for path in map(tree.name, tie))
        for holder, other in zip(tie[1:], others, strict=True):
            if other != first and not is_ignored(state, tensor_at(holder)):
                put_tensor(holder, copy.deepcopy(tensor_at(holder)))
    for names in paths:
        tie = [holder for holder in map(tree.holder, names) if holder]
        is_synced = any(tensor is not None and not is_ignored(state, tensor) for tensor in map(tensor_at, tie))
        if is_synced and is_apart(tie):
            note(TIES_FROM_RANK_ZERO.id, "every rank takes rank 0's ties")
            restore_tie(tie)


TIES_FROM_RANK_ZERO = Patch(
    id="ties-from-rank-zero",
    fixes="ranks built with init_empty_weights or to_empty get rank 0's ties",
    symptom="FSDP(..., sync_module_states=True) hangs in a broadcast when the other ranks use init_empty_weights",
    signatures=(r"in _sync_module_params_and_buffers",),
    needs=("tied-meta-init",),
    cause="""
        accelerate's `init_empty_weights` and torch's `to_empty` untie a model before FSDP1 sees it. Rank 0, which
        loaded the weights, still has its ties, so with `sync_module_states=True` the ranks broadcast different lists
        of tensors. The patch gives every rank rank 0's ties first. Delete it when FSDP1 syncs ties along with values.
    """,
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
