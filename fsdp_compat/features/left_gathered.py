"""Weights that a pass leaves gathered: they serve the next pass, as on stock, until a shard changes under them.

Freeing them any sooner would put a collective into passes that hold none, where ranks may be out of step.
"""

import weakref
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import ordinary_tensors
from fsdp_compat.fsdp import shard_listing
from fsdp_compat.fsdp.param_groups import is_gathered, is_resting, reshard, shards_of
from fsdp_compat.fsdp.peers import peers_of
from fsdp_compat.fsdp.states import (
    ParamGroup,
    UnitState,
    groups_under,
    is_in_pass,
    is_root,
    keeps_all_gathered,
    runs_on_copy,
    stage_of,
)
from fsdp_compat.fsdp.tensors import edits_of, local_part
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

AFTER_EVAL, AFTER_STEP = "stale-after-eval", "stale-after-step"
CHANGE = "weights that a pass left gathered are gathered again after their shards change"
_COPIES = "_fsdp_compat_copies"
_waiting: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()  # root -> the patch that watches it
_step_hooks: list[Any] = []  # only while a root waits: a healthy job's step runs as it did


class LeftGathered:
    """What passes without gradients have left gathered of one model."""

    def __init__(self, root: UnitState) -> None:
        self.root = root
        self.groups: list[Any] = []
        self.marks: dict[Any, tuple[Any, Any]] = {}  # of each unit's shards, when it was gathered
        self.others: set[Any] = set()  # gathered by the user, or for a backward pass
        self.was_freed = False  # perhaps on this rank alone
        self.listed: list[Any] = []

    def begin_pass(self) -> None:
        gathered = filter(is_gathered, groups_under(self.root))
        self.others = {group for group in gathered if stage_of(group) != "FORWARD"} - set(self.groups)

    def end_pass(self) -> None:
        self.groups = [group for group in groups_under(self.root) if is_resting(group) and group not in self.others]
        self.marks = {group: self.marks.get(group) or _mark(group) for group in self.groups}
        self.was_freed = False
        self.listed = shard_listing.begin(self.groups)
        if any(shard.requires_grad for group in self.groups for shard in shards_of(group)):
            free_before_step(self.root, AFTER_EVAL)

    def refresh(self, may_vote: bool = True) -> None:
        """Free the copies if a shard has changed. Without `may_vote`, also where it would take a collective to tell."""
        shard_listing.end(self.listed)
        self.groups = list(filter(is_resting, self.groups))
        self.marks = {group: self.marks[group] for group in self.groups}
        if not self.groups and not self.was_freed:
            return
        peers = peers_of(self.root)
        votes = peers and may_vote and peers.can_talk()
        changed = _have_changed(self.marks)
        if keeps_all_gathered(self.root):  # the pass holds no collective, so the ranks may be out of step
            if changed and peers:
                wait_for_all_ranks(
                    "a forward pass after a change of the weights", "Change them on all.", peers.groups[0]
                )
        elif peers and votes:
            changed, self.was_freed = map(bool, peers.within_replica().largest([changed, self.was_freed]))
        else:
            self.was_freed = True
        if changed:
            announce(AFTER_EVAL, CHANGE)
        if changed or self.was_freed:
            with ordinary_tensors():
                for group in self.groups:
                    reshard(group)
            self.groups, self.marks = [], {}
            self.was_freed &= not votes

    def is_stale(self) -> bool:
        """As far as this rank can tell."""
        return _have_changed({group: self.marks[group] for group in filter(is_resting, self.groups)})

    def hand_over(self) -> None:
        """To a pass with gradients or to the user, who will free them."""
        self.groups, self.marks, self.was_freed = [], {}, False
        stop_waiting(self.root, AFTER_EVAL)


def left_gathered(root: UnitState) -> LeftGathered:
    return vars(root).get(_COPIES) or vars(root).setdefault(_COPIES, LeftGathered(root))


def free_copies(root: UnitState) -> None:
    """Ahead of an edit that every rank makes: free what passes have left gathered, and not what the user has."""
    if is_root(root) and not runs_on_copy(root) and not is_in_pass(root):
        left = left_gathered(root)
        shard_listing.end(left.listed)
        with ordinary_tensors():
            for group in filter(is_resting, groups_under(root) if _waiting.get(root) == AFTER_STEP else left.groups):
                reshard(group)
        left.groups, left.marks = [], {}


def free_before_step(root: UnitState, patch_id: str) -> None:
    """A step reaches every rank, also one that holds no part of what it changes."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    _waiting.setdefault(root, patch_id)
    if not _step_hooks:
        _step_hooks.append(register_optimizer_step_pre_hook(free_stepped))


def stop_waiting(root: UnitState, patch_id: str) -> None:
    if _waiting.get(root) == patch_id:
        del _waiting[root]
    if _step_hooks and not _waiting:
        _step_hooks.pop().remove()


def free_stepped(optimizer: Any, *_: Any) -> None:
    stepped = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    for root, patch_id in list(_waiting.items()):
        for group in groups_under(root) if not runs_on_copy(root) else ():
            if is_resting(group) and not stepped.keys().isdisjoint(map(id, shards_of(group))):
                if any(parameter.grad is not None for parameter in stepped.values()):
                    announce(patch_id, CHANGE)
                with ordinary_tensors():
                    reshard(group)


def _mark(group: ParamGroup) -> tuple[Any, Any]:
    """Versions count edits alike on every rank. Sums see those that go through `.data`, too."""
    import torch

    shards = shards_of(group)
    values = [local_part(shard).detach() for shard in shards]
    plain = [value for value in values if type(value) is torch.Tensor and value.element_size() > 1]
    versions = [(id(shard), edits_of(shard), shard.requires_grad) for shard in shards]
    return versions, [value.sum(dtype=torch.float32) for value in plain]


def _have_changed(marks: dict[Any, tuple[Any, Any]]) -> bool:
    """Waits for the device once."""
    import torch

    pairs = [(before, _mark(group)) for group, before in marks.items()]
    if any(before[0] != now[0] for before, now in pairs):
        return True
    sums = [[total for pair in pairs for total in pair[side][1]] for side in (0, 1)]
    return bool(sums[0]) and not torch.equal(*(torch.stack(side).view(torch.int32) for side in sums))  # NaN too
