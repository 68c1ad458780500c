"""Keeps the collectives of ranks that run different units in one order.

While the ranks negotiate, each says which collective it wants before it starts one. All then run the most urgent, and
a rank that did not want it shadows it: it gathers and discards, or reduces zeros. One that has finished its
pass goes on shadowing until all have. Negotiating costs an all-reduce for each collective, so it is on only for a
model's first passes, for a few after the ranks' arguments last differed, and for good once ranks with like arguments
have run different units. The arguments are compared in the store, and so is the order of the collectives afterwards.

No rank waits for one that it would not wait for on stock. So replicas meet only in a backward pass that reduces across
them. And where the units stay gathered, the passes between the first and that one are quiet: ranks may have different
numbers of them, and one that wants a gather there is served when the others come to reduce.
"""

import contextlib
import enum
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from fsdp_compat.engine.record import Demand
from fsdp_compat.features.training.uneven_ranks.skipping import Risk, Survey, fingerprint
from fsdp_compat.features.training.uneven_ranks.trail import Trail
from fsdp_compat.fsdp.param_groups import has_shards, is_gathered, shards_of
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel, position_of
from fsdp_compat.fsdp.states import (
    keeps_all_gathered,
    reduces_gradients,
    runs_on_copy,
)
from fsdp_compat.fsdp.tensors import is_in_backward, map_tensors
from fsdp_compat.ranks.meetings import agree

WATCHED_PASSES = 3
_DONE = -1
_NO_INPUTS = -(1 << 40)  # below every fingerprint and its negative
IN_LOCKSTEP = Demand()


class Action(enum.IntEnum):
    # A gather goes first, so that no rank must reduce a unit while it is half way through that unit's backward.
    REDUCE = 0
    GATHER = 1


class Shadow(Protocol):
    """What FSDP1 or FSDP2 must do for a unit that only other ranks run."""

    def check(self, unit: Any) -> None:
        """Runs on every rank when they disagree about a unit, and raises if no rank can shadow it."""

    def gather(self, unit: Any) -> None: ...

    def reduce(self, unit: Any) -> None: ...

    def release(self, unit: Any) -> None: ...


@dataclass
class _Watch:
    """What one set of peers knows together."""

    peers: Peers
    passes: float  # left to negotiate
    inputs_differed: bool = False
    ever_contested: bool = False


class Lockstep(Handler):
    def __init__(self, model: ShardedModel, survey: Survey, peers: Peers, shadow: Shadow) -> None:
        super().__init__(model)
        IN_LOCKSTEP.turn_on()
        self.units, self.survey, self.shadow = model.groups, survey, shadow
        passes = math.inf if survey.risk is Risk.DECLARED else WATCHED_PASSES
        self.everyone = _Watch(peers, passes)
        self.replica = _Watch(peers.within_replica(), passes) if len(peers.groups) > 1 else self.everyone
        self.watch = self.replica  # this pass's
        self.phase: str | None = None  # "forward" or "backward"
        self.training = False
        self.inputs: list[int] = []  # the fingerprint of each pass with gradients since the last reduction
        self.current: int | None = None  # this pass's fingerprint, until the ranks have compared theirs
        self.opened = False  # every rank is in this pass
        self.quiet = False
        self.may_be_quiet = survey.risk is not Risk.DECLARED  # changes only while all ranks are in one pass
        self.warm = False  # a pass has ended since the last reduction
        self.awaits_reduction = False
        self.contested: set[int] = set()  # the units of this pass that not all ranks wanted at once
        self.serving = False
        self.trail = Trail()
        self.is_split = any(map(has_shards, self.units))

    @classmethod
    def if_needed(cls, model: ShardedModel, survey: Survey, shadow: Shadow) -> "Lockstep | None":
        peers = peers_of(model.root)
        if survey.risk is Risk.NONE or len(model.groups) < 2 or not peers or peers.size == 1 or not peers.can_talk():
            return None
        return cls(model, survey, peers, shadow)

    @property
    def ever_contested(self) -> bool:
        return self.replica.ever_contested or self.everyone.ever_contested

    def forward_begun(self, module: Any, args: Any, kwargs: Any) -> None:
        import torch

        if runs_on_copy(self.root) or is_in_backward():  # as with activation checkpointing around the whole model
            return
        self._begin("forward")
        self.training = module.training and torch.is_grad_enabled()
        self.current = fingerprint(args, kwargs) if self.survey.risk is Risk.BY_INPUT else None
        if torch.is_grad_enabled():
            self.awaits_reduction = True
            self.inputs = [*{*self.inputs}, self.current] if self.current is not None else []
        gathered, keeps = list(map(is_gathered, self.units)), keeps_all_gathered(self.root)
        self.quiet = keeps and self.may_be_quiet and (all(gathered) or (self.warm and any(gathered)))
        # Outside training, one rank alone may run a model whose weights are whole.
        may_gather = self.is_split if keeps else not all(gathered)
        if self.is_split and not self.quiet and (self.training or may_gather):
            self._open()

    def forward_output(self, output: Any) -> Any:
        if runs_on_copy(self.root) or is_in_backward() or self.phase != "forward":
            return output
        is_last = not self.awaits_reduction or not _trains(self.units)  # no reduction will end this step
        if self.opened and self.watch.passes:
            self._negotiate(_DONE)
            is_last = not self.watch.peers.largest([not is_last])[0]  # gradients may be on in only some ranks
        self._finish(counts=is_last)
        if is_last and self.opened:  # no backward pass will even out which units are gathered
            for index in self.contested:
                self.shadow.release(self.units[index])
        # Where the ranks have not compared, only a transformers model is known never to detach its output.
        is_unsure = self.survey.risk is Risk.BY_INPUT and (self.quiet or self.replica is not self.everyone)
        may_have_skipped = self.contested or (is_unsure and self.training and self.survey.is_of_transformers)
        return _in_the_graph(output, self.units) if may_have_skipped else output

    def backward_begun(self) -> None:
        if self.phase == "backward":
            return
        reduces, across_replicas = reduces_gradients(self.root)
        self._begin("backward")
        self.trail.reductions_of_pass = 0
        follows_quiet = self.may_be_quiet and keeps_all_gathered(self.root)
        self.quiet = follows_quiet and not reduces
        self.opened = not self.quiet and self.is_split  # without shards, only a reduction shows that all are here
        # The last pass decides the order of the reductions, and the others which units have one.
        self.current = zlib.crc32(repr((sorted({*self.inputs}), self.inputs[-1:])).encode())
        self.current = self.current if self.survey.risk is Risk.BY_INPUT else None
        if self.opened and follows_quiet and (self.watch.passes or self.current is not None):
            self._negotiate(_DONE, self.current)
        if across_replicas and self.replica is not self.everyone:
            self.watch = self.everyone
            self._open()

    def end_backward(self, reduced: bool) -> None:
        if self.opened and self.watch.passes:
            self._negotiate(_DONE)
        self._finish(counts=reduced)
        self.awaits_reduction = not reduced
        if reduced:
            self.warm, self.inputs = False, []
            if self.watch is not self.replica:
                self.replica.passes = max(self.replica.passes - 1, 0)

    def after_backward(self) -> None:
        """Every reduction has been started, and the optimizer has yet to step."""
        if not self.awaits_reduction and self.trail.reductions_of_pass:
            self.trail.compare(self.everyone.peers)
            self.trail.reductions_of_pass = 0

    @property
    def negotiating(self) -> bool:
        if self.phase is None or self.serving:
            return False
        if self.quiet:
            return self.watch.passes > 0 or self.survey.risk is Risk.BY_INPUT
        return self.watch.passes > 0 or not self.opened

    def record(self, unit: Any, action: Action) -> None:
        """Call it for each collective of a unit, in a pass or not, and for a shadow's too."""
        self.trail.add(position_of(unit), is_gather=action is Action.GATHER)

    def wait_for_turn(self, unit: Any, action: Action) -> None:
        """Returns when every rank is about to join this collective."""
        if not self.negotiating:
            return
        index = position_of(unit)
        if not self.opened and not self.quiet:
            self._open()
        if self.negotiating:
            # Ranks that are busy off the main chain, or further back, go first: the others then wait for them once.
            forward = self.phase == "forward"
            kind = 2 * (2 * action + self.survey.side[index]) + forward
            self._negotiate(kind * len(self.units) + self._urgency(index, forward))

    def _begin(self, phase: str) -> None:
        self.phase, self.watch, self.opened, self.contested = phase, self.replica, False, set()

    def _open(self) -> None:
        self.opened = True
        if self.current is not None:
            self._negotiate(_DONE, self.current)

    def _finish(self, counts: bool) -> None:
        if self.opened:
            if not self.contested:  # other passes count a little, since no reduction may ever come
                self.watch.passes = max(self.watch.passes - (1 if counts else 1 / 8), 0)
            self.may_be_quiet &= not self.ever_contested
        self.phase, self.warm = None, True

    def _negotiate(self, wish: int, inputs: int | None = None) -> None:
        watch, compared = self.watch, [_NO_INPUTS] * 2 if inputs is None else [inputs, -inputs]
        if not watch.passes and agree(watch.peers, "turn", (wish, inputs)):
            return
        while True:
            winner, lowest, highest_inputs, lowest_inputs = watch.peers.largest([wish, -wish, *compared])
            if winner == _DONE and inputs is not None and highest_inputs != -lowest_inputs:
                watch.inputs_differed = True
                watch.passes = max(watch.passes, WATCHED_PASSES + 1)
            kind, urgency = divmod(winner, len(self.units))
            index = self._urgency(urgency, bool(kind % 2))
            if winner != -lowest:
                self.shadow.check(self.units[index])
                self.contested.add(index)
                watch.ever_contested = True
                # If the arguments gave no warning this time, they will give none next time.
                watch.passes = max(watch.passes, WATCHED_PASSES) if watch.inputs_differed else math.inf
            if winner == wish:
                return
            with self.in_turn():
                serve = self.shadow.gather if kind // 4 == Action.GATHER else self.shadow.reduce
                serve(self.units[index])

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        before, self.serving = self.serving, True
        try:
            yield
        finally:
            self.serving = before

    def _urgency(self, index: int, forward: bool) -> int:
        """Maps a unit's index to its urgency, and back."""
        return len(self.units) - 1 - index if forward else index


def _trains(units: list[Any]) -> bool:
    return any(shard.requires_grad for unit in units for shard in shards_of(unit))


def _in_the_graph(output: Any, units: list[Any]) -> Any:
    """A rank that skipped all that trains must still be able to call backward, and so join the others."""
    import torch

    found: list[bool] = []

    def look(tensor: Any) -> Any:
        found.append(tensor.requires_grad)
        return tensor

    def anchor(tensor: Any) -> Any:
        return tensor + tensor.new_zeros((), requires_grad=True) if tensor.is_floating_point() else tensor

    if not torch.is_grad_enabled():
        return output
    map_tensors(look, output)
    return map_tensors(anchor, output) if not any(found) and _trains(units) else output
