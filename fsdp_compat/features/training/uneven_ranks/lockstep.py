"""Keeps the collectives of ranks that run different units in one order.

The ranks vote on each collective before they start it (see turns.py), and one that has finished its pass goes on
shadowing until all have. A vote is an all-reduce that the host waits for. So they vote only in a model's first passes,
in a few after their arguments last differed, and for good once ranks with like arguments have run different units.
Otherwise they compare the arguments in the store, and the order of the collectives afterwards.

No rank waits for one that it would not wait for on stock. So replicas meet only in a backward pass that reduces across
them. And where the units stay gathered, the passes between the first and that one are local: ranks may have different
numbers of them, and one that wants a gather there is served when the others come to reduce.
"""

import contextlib
import dataclasses
import enum
import math
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.record import Demand
from fsdp_compat.features.training.uneven_ranks.skipping import Risk, Survey, fingerprint
from fsdp_compat.features.training.uneven_ranks.trail import Trail
from fsdp_compat.features.training.uneven_ranks.turns import FIRST_PASSES, NO_REQUEST, Collective, Request, Voters
from fsdp_compat.fsdp.param_groups import has_shards, is_gathered, shards_of
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel, position_of
from fsdp_compat.fsdp.states import keeps_all_gathered, reduces_gradients, runs_on_copy
from fsdp_compat.fsdp.tensors import is_in_backward, map_tensors
from fsdp_compat.ranks.meetings import agree
from fsdp_compat.ranks.votes import largest

IN_LOCKSTEP = Demand()
_SHARE_OF_A_STEP = 1 / 8  # a pass that ends no step counts a little, since no reduction may ever come


class Shadow(Protocol):
    """What FSDP1 or FSDP2 must do for a unit that only other ranks run."""

    def check(self, unit: Any) -> None:
        """Runs on every rank when they disagree about a unit, and raises if no rank can shadow it."""

    def gather(self, unit: Any) -> None: ...

    def reduce(self, unit: Any) -> None: ...

    def release(self, unit: Any) -> None: ...


class _Phase(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    ENDED = enum.auto()


class _Scope(enum.Enum):
    """Which ranks run a pass."""

    UNKNOWN = enum.auto()  # perhaps this one alone, until it wants a collective
    LOCAL = enum.auto()  # each for itself, since the units are gathered and nothing is reduced
    SHARED = enum.auto()  # all of the voters


@dataclasses.dataclass
class _Pass:
    phase: _Phase
    voters: Voters
    scope: _Scope = _Scope.UNKNOWN
    inputs: int | None = None  # a fingerprint, if the arguments decide which units run
    is_training: bool = False  # of a forward pass
    diverged: set[int] = dataclasses.field(default_factory=set)  # the units that not all ranks wanted at once


@dataclasses.dataclass
class _Step:
    """The passes since the last reduction."""

    inputs: list[int] = dataclasses.field(default_factory=list)  # the fingerprints of those with gradients
    has_ended_a_pass: bool = False
    awaits_reduction: bool = False


class Lockstep(Handler):
    def __init__(self, model: ShardedModel, survey: Survey, peers: Peers, shadow: Shadow) -> None:
        super().__init__(model)
        IN_LOCKSTEP.turn_on()
        self.units, self.survey, self.shadow = model.groups, survey, shadow
        self._has_shards = any(map(has_shards, self.units))
        passes = math.inf if survey.risk is Risk.DECLARED else FIRST_PASSES
        self._everyone = Voters(peers, passes)
        self._replica = Voters(peers.within_replica(), passes) if len(peers.groups) > 1 else self._everyone
        self._allows_local_passes = survey.risk is not Risk.DECLARED  # changes only in a shared pass
        self._pass, self._step, self.trail = _Pass(_Phase.ENDED, self._replica), _Step(), Trail()
        self._has_turn = False

    @classmethod
    def if_needed(cls, model: ShardedModel, survey: Survey, shadow: Shadow) -> "Lockstep | None":
        peers = peers_of(model.root)
        if survey.risk is Risk.NONE or len(model.groups) < 2 or not peers or peers.size == 1 or not peers.can_talk():
            return None
        return cls(model, survey, peers, shadow)

    @property
    def ranks_have_diverged(self) -> bool:
        return self._replica.have_diverged or self._everyone.have_diverged

    def forward_begun(self, module: Module, args: Any, kwargs: Any) -> None:
        import torch

        if runs_on_copy(self.root) or is_in_backward():  # as with activation checkpointing around the whole model
            return
        step, inputs = self._step, fingerprint(args, kwargs) if self.survey.risk is Risk.BY_INPUT else None
        is_training = module.training and torch.is_grad_enabled()
        self._pass = _Pass(_Phase.FORWARD, self._replica, inputs=inputs, is_training=is_training)
        if torch.is_grad_enabled():
            step.awaits_reduction = True
            if inputs is not None:
                step.inputs = [*set(step.inputs), inputs]
        gathered, stay_gathered = list(map(is_gathered, self.units)), keeps_all_gathered(self.root)
        were_gathered = all(gathered) or (step.has_ended_a_pass and any(gathered))
        if stay_gathered and were_gathered and self._allows_local_passes:
            self._pass.scope = _Scope.LOCAL
        # Outside training, one rank alone may run a model whose weights are whole.
        elif self._has_shards and (is_training or stay_gathered or not all(gathered)):
            self._share_pass()

    def forward_output(self, output: Any) -> Any:
        current = self._pass
        if runs_on_copy(self.root) or is_in_backward() or current.phase is not _Phase.FORWARD:
            return output
        ends_step = not self._step.awaits_reduction or not _trains(self.units)  # no reduction will follow
        if current.scope is _Scope.SHARED and current.voters.passes_left:
            self._take_turn(NO_REQUEST)
            # Gradients may be on in only some ranks.
            ends_step = not largest(current.voters.peers, [not ends_step])[0]
        self._end_pass(ends_step)
        if ends_step and current.scope is _Scope.SHARED:  # no backward pass will even out which units are gathered
            for position in current.diverged:
                self.shadow.release(self.units[position])
        # Where the ranks have not compared, only a transformers model is known never to detach its output.
        all_compared = current.scope is not _Scope.LOCAL and self._replica is self._everyone
        is_unsure = self.survey.risk is Risk.BY_INPUT and not all_compared
        may_have_skipped = current.diverged or (is_unsure and current.is_training and self.survey.is_of_transformers)
        return _in_the_graph(output, self.units) if may_have_skipped else output

    def backward_begun(self) -> None:
        if self._pass.phase is _Phase.BACKWARD:
            return
        current = self._pass = _Pass(_Phase.BACKWARD, self._replica)
        self.trail.begin_backward()
        if self.survey.risk is Risk.BY_INPUT:
            # The last pass decides the order of the reductions, and the others which units have one.
            current.inputs = zlib.crc32(repr((sorted(set(self._step.inputs)), self._step.inputs[-1:])).encode())
        reduces, across_replicas = reduces_gradients(self.root)
        may_follow_local_passes = self._allows_local_passes and keeps_all_gathered(self.root)
        if may_follow_local_passes and not reduces:
            current.scope = _Scope.LOCAL
        elif self._has_shards:  # without shards, only a reduction shows that all are here
            current.scope = _Scope.SHARED
            if may_follow_local_passes and (current.voters.passes_left or current.inputs is not None):
                self._take_turn(NO_REQUEST, current.inputs)
        if across_replicas and self._replica is not self._everyone:
            current.voters = self._everyone
            self._share_pass()

    def end_backward(self, reduced: bool) -> None:
        if self._pass.scope is _Scope.SHARED and self._pass.voters.passes_left:
            self._take_turn(NO_REQUEST)
        self._end_pass(ends_step=reduced)
        if not reduced:
            self._step.awaits_reduction = True
            return
        self._step = _Step()
        if self._pass.voters is not self._replica:
            self._replica.count_down(1)

    def after_backward(self) -> None:
        """Every reduction has been started, and the optimizer has yet to step."""
        if not self._step.awaits_reduction and self.trail.has_reduced:
            self.trail.compare(self._everyone.peers)

    @property
    def takes_turns(self) -> bool:
        """Must this rank ask the others before it starts a collective?"""
        current = self._pass
        if current.phase is _Phase.ENDED or self._has_turn:
            return False
        if current.scope is _Scope.LOCAL:
            return current.voters.passes_left > 0 or self.survey.risk is Risk.BY_INPUT
        return current.voters.passes_left > 0 or current.scope is _Scope.UNKNOWN

    def record(self, unit: Any, collective: Collective) -> None:
        """Call it for each collective of a unit, in a pass or not, and for a shadow's too."""
        self.trail.add(position_of(unit), is_gather=collective is Collective.GATHER)

    def wait_for_turn(self, unit: Any, collective: Collective) -> None:
        """Return when every rank is about to join this collective."""
        if not self.takes_turns:
            return
        if self._pass.scope is _Scope.UNKNOWN:
            self._share_pass()
        if self.takes_turns:
            position = position_of(unit)
            request = Request(collective, self.survey.side[position], self._pass.phase is _Phase.FORWARD, position)
            self._take_turn(request.encode(len(self.units)))

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """The ranks have already agreed on the collectives of this block."""
        before, self._has_turn = self._has_turn, True
        try:
            yield
        finally:
            self._has_turn = before

    def _share_pass(self) -> None:
        self._pass.scope = _Scope.SHARED
        if self._pass.inputs is not None:
            self._take_turn(NO_REQUEST, self._pass.inputs)

    def _end_pass(self, ends_step: bool) -> None:
        current = self._pass
        if current.scope is _Scope.SHARED:
            if not current.diverged:
                current.voters.count_down(1 if ends_step else _SHARE_OF_A_STEP)
            self._allows_local_passes &= not self.ranks_have_diverged
        current.phase, self._step.has_ended_a_pass = _Phase.ENDED, True

    def _take_turn(self, request: int, inputs: int | None = None) -> None:
        """Shadow the other ranks' collectives until this request wins. `NO_REQUEST` wins when no rank has one."""
        voters = self._pass.voters
        if not voters.passes_left and agree(voters.peers, "turn", (request, inputs)):
            return
        while True:
            winner, is_unanimous = voters.vote(request, inputs)
            if is_unanimous:
                return
            collective, _, _, position = Request.decode(winner, len(self.units))
            self.shadow.check(self.units[position])
            self._pass.diverged.add(position)
            voters.note_divergence()
            if winner == request:
                return
            join = self.shadow.gather if collective is Collective.GATHER else self.shadow.reduce
            with self.in_turn():
                join(self.units[position])


def _trains(units: list[Any]) -> bool:
    return any(shard.requires_grad for unit in units for shard in shards_of(unit))


def _in_the_graph(output: Any, units: list[Any]) -> Any:
    """A rank that skipped all that trains must still be able to call backward, and so join the others."""
    import torch

    found: list[bool] = []

    def look(tensor: Tensor) -> Any:
        found.append(tensor.requires_grad)
        return tensor

    def anchor(tensor: Tensor) -> Any:
        return tensor + tensor.new_zeros((), requires_grad=True) if tensor.is_floating_point() else tensor

    if not torch.is_grad_enabled():
        return output
    map_tensors(look, output)
    return map_tensors(anchor, output) if not any(found) and _trains(units) else output
