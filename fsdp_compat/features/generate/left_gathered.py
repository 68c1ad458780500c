"""Weights that a pass leaves gathered: they serve the next pass, as on stock, until a shard changes under them.

A change shows as an optimizer's step, or in the version counter of a shard or of its `.data`. None takes a collective
or a read of the device, so passes cost what they do on stock, and may be out of step wherever they may there. Only
after a write that some ranks may have passed over are the values compared.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import ordinary_tensors
from fsdp_compat.features.generate import edit_verdicts
from fsdp_compat.features.optimizers.step_hooks import StepWatch
from fsdp_compat.features.training.stray_gradients import StrayGradients
from fsdp_compat.fsdp.param_groups import (
    copies_of,
    is_freed_by_forward,
    is_frozen,
    is_resting,
    keeps_original_parameters,
    matches_copies,
    reshard,
    shards_of,
    versions_of,
)
from fsdp_compat.fsdp.process_groups import peers_of
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel, model_of
from fsdp_compat.fsdp.states import ParamGroup, UnitState, is_in_pass, is_root, runs_on_copy
from fsdp_compat.fsdp.tensors import is_dtensor, local_part
from fsdp_compat.ranks.rendezvous import has_peers

AFTER_EVAL, AFTER_STEP = "stale-after-eval", "stale-after-step"
CHANGE = "weights that a pass left gathered are gathered again after their shards change"
_waiting: "weakref.WeakSet[LeftGathered]" = weakref.WeakSet()


class LeftGathered(Handler):
    """What forward passes have left gathered of one model."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.patch_id = AFTER_EVAL  # AFTER_STEP from a pass with gradients until its backward pass
        self._versions: dict[ParamGroup, Any] = {}  # of the shards, when they were gathered
        self._data_writes: Any = None  # to the shards, after a pass without gradients
        self._others: set[ParamGroup] = set()  # what the user has gathered
        self.untouched: list[tuple[Any, Any]] = []  # FSDP2's copies that had no gradient, each with its shard
        self.has_slices = model.fsdp == 1 and any(map(keeps_original_parameters, model.groups))
        if self.has_slices and (ranks := self._shard_group()):
            edit_verdicts.prepare(ranks)

    def _shard_group(self) -> Any:
        peers = peers_of(self.root)
        return peers.groups[0] if peers and has_peers(peers.groups[0]) else None

    @property
    def groups(self) -> list[ParamGroup]:
        return list(filter(is_resting, self._versions))

    def begin_pass(self) -> None:
        """Call it ahead of a pass without gradients."""
        self._others = set(filter(is_resting, self.model.groups)) - self._versions.keys()

    def free_as_a_pass_would(self) -> None:
        """Nothing watches what the user has gathered, and they may count on FSDP2's next pass to free it."""
        with ordinary_tensors():
            for group in filter(is_freed_by_forward, self._others):
                reshard(group)

    def end_pass(self, patch_id: str = AFTER_EVAL) -> None:
        if patch_id == AFTER_STEP:
            self.patch_id, self._others = patch_id, set()
        left = [group for group in filter(is_resting, self.model.groups) if group not in self._others]
        if patch_id == AFTER_EVAL and left and (not self._data_writes or self._versions.keys() != set(left)):
            self._watch_data(left)
        elif self._data_writes:
            self._data_writes.assigned.clear()  # FSDP1 assigns in every pass
        self._versions = {group: self._versions.get(group) or versions_of(group) for group in left}
        self.untouched = []
        if patch_id == AFTER_EVAL:
            self.untouched = [(copy, shard) for group in left for copy, shard in copies_of(group) if copy.grad is None]
        if left:
            _waiting.add(self)
            if any(shard.requires_grad for group in left for shard in shards_of(group)):
                _steps.add(patch_id, self)

    def _watch_data(self, groups: list[ParamGroup]) -> None:
        from fsdp_compat.fsdp.data_writes import DataWrites

        self._stop_watching_data()
        shards = [shard for group in groups for shard in shards_of(group)]
        homes = {id(shard): group for group in groups for shard in shards_of(group)}
        self._data_writes = DataWrites(shards, [local_part(shard) for shard in shards if is_dtensor(shard)])
        self._data_writes.is_users_assignment = lambda shard: id(shard) not in homes or is_resting(homes[id(shard)])

    def _stop_watching_data(self) -> None:
        if self._data_writes:
            self._data_writes.close()
            self._data_writes = None

    def is_stale(self) -> bool:
        groups = self.groups
        if groups and self._data_writes and (self._data_writes.assigned or self._data_writes.count()):
            return True
        return any(self._versions[group] != versions_of(group) for group in groups)

    def refresh(self) -> None:
        """Free the copies if a shard has been edited. Call it ahead of their use."""
        if not self._versions:
            return
        self._versions = {group: self._versions[group] for group in self.groups}
        if not self.is_stale():
            return
        ranks = self._shard_group()  # one of them that gathered alone would hang
        if not ranks or edit_verdicts.meet_to_gather(ranks, self._holders_of_written(), self._has_changed):
            announce(self.patch_id, CHANGE)
            self.free(self.groups)
            return
        self._versions = {group: versions_of(group) for group in self._versions}
        if self._data_writes:
            self._data_writes.restart()

    def _holders_of_written(self) -> set[range]:
        """Find the ranks that hold each of FSDP1's original parameters that was written."""
        from fsdp_compat.fsdp.weights.flat_parameters import slots

        if not self.has_slices:
            return set()
        written = {*self._data_writes.counts(), *self._data_writes.assigned} if self._data_writes else set()
        for group, before in self._versions.items():
            written.update(key for key, *_ in set(versions_of(group)).difference(before))
        found = (slot for state in self.model.states for slot in slots(state))
        return {slot.ranks for slot in found if id(slot.parameter) in written and 0 not in slot.shape}

    def _has_changed(self) -> bool:
        return not all(map(matches_copies, self.groups))

    def free(self, groups: list[ParamGroup]) -> None:
        with ordinary_tensors():
            for group in groups:
                reshard(group)
                del self._versions[group]
        if not self._versions:
            self._stop_watching_data()

    def hand_over(self) -> None:
        """Leave the copies to a pass with gradients, to a backward pass or to the user, who will free them."""
        self.patch_id, self._versions, self.untouched = AFTER_EVAL, {}, []
        if self._data_writes:
            self._stop_watching_data()
        _waiting.discard(self)
        _steps.release(self)

    def close(self) -> None:
        self.hand_over()
        _steps.remove(self)


def left_gathered(root: UnitState) -> LeftGathered:
    """The root must have had its first use."""
    model = model_of(root) or ShardedModel(root, has_run=True)
    return model.shared(LeftGathered)


def free_copies(root: UnitState) -> None:
    """Free what passes have left gathered, and not what the user has. Every rank must be about to make an edit."""
    if is_root(root) and not runs_on_copy(root) and not is_in_pass(root):
        left_gathered(root).free(left_gathered(root).groups)


def free_copies_of(parameters: Iterable[Tensor], changes_them: bool = True) -> None:
    """Call it where these shards are edited on every rank, also on one that holds no part of them."""
    edited = set(map(id, parameters))
    for left in list(_waiting):
        groups = [group for group in left.groups if not edited.isdisjoint(map(id, shards_of(group)))]
        if left.has_slices and any(id(shard) in edited for group in left.model.groups for shard in shards_of(group)):
            # A script may leave out a rank's empty parts, and all ranks must free the same units.
            groups = [group for group in left.groups if group in groups or not is_frozen(group)]
        if groups and not runs_on_copy(left.root):
            if changes_them:
                announce(left.patch_id, CHANGE)
            left.free(groups)


def shards_behind_copies() -> dict[int, Any]:
    """Map the id of each copy that FSDP2 has left on a module to the shard whose place it takes."""
    return {id(copy): shard for left in list(_waiting) for group in left.groups for copy, shard in copies_of(group)}


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stepped = [parameter for parameter in held if parameter.requires_grad]
    missed = {id(shard) for left in _waiting for copy, shard in left.untouched if copy.grad is not None}
    if not missed.isdisjoint(map(id, stepped)):
        raise FsdpCompatError(
            "After an evaluation, parameters() gave FSDP2's gathered copies, and the gradients that were set on those "
            "would not reach this step. List the parameters once, before the first forward pass."
        )
    for left in list(_waiting):
        if left.patch_id == AFTER_STEP and (strays := StrayGradients.of(left.root)):
            strays.check(left.groups, stepped)
    if not any(map(callable, (*args[1:], *kwargs.values()))):
        # A step moves nothing that has no gradient. FSDP1's empty parts never have one, so its ranks would disagree.
        stepped = [parameter for parameter in stepped if parameter.grad is not None or not is_dtensor(parameter)]
    free_copies_of(stepped, changes_them=any(parameter.grad is not None for parameter in stepped))


_steps = StepWatch[LeftGathered](_before_step)  # only while a copy waits
