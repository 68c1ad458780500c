"""Keeps the collectives of ranks that run different units in one order.

While the ranks negotiate, each says which collective it wants before it starts one. All then run the most urgent, and
a rank that did not want it joins as a bystander: it gathers and discards, or reduces zeros. One that has finished its
pass stays a bystander until all have. Negotiating costs an all-reduce for each collective, so it is on only for a
model's first passes, for a few after the ranks' arguments or wishes last differed, and always if data routes the units.
"""

import enum
import math
from typing import Any, Protocol

from fsdp_compat.toolkit.uneven.peers import Peers
from fsdp_compat.toolkit.uneven.skipping import Layout, Risk, fingerprint

WATCHED_PASSES = 3
_DONE = -1
_SEAT = "_fsdp_compat_seat"
_LOCKSTEP = "_fsdp_compat_lockstep"


class Action(enum.IntEnum):
    # A gather goes first, so that no rank must reduce a unit while it is half way through that unit's backward.
    REDUCE = 0
    GATHER = 1


class Bystander(Protocol):
    """What FSDP1 or FSDP2 must do for a unit that only other ranks run."""

    def check(self, unit: Any) -> None:
        """Runs on every rank when they disagree about a unit, and raises if no rank can be its bystander."""

    def gather(self, unit: Any) -> None: ...

    def reduce(self, unit: Any) -> None: ...

    def release(self, unit: Any) -> None: ...


class Lockstep:
    def __init__(self, units: list[Any], layout: Layout, peers: Peers, bystander: Bystander) -> None:
        """`units` are in the model's order, parents first."""
        self.units, self.layout, self.peers, self.bystander = units, layout, peers, bystander
        self.watch = math.inf if layout.risk is Risk.ROUTED else WATCHED_PASSES  # passes left to negotiate
        self.phase: str | None = None  # "forward" or "backward"
        self.inputs: int | None = None  # this pass's fingerprint, until the ranks have compared theirs
        self.opened = False  # this pass has had a collective, so every rank is in it
        self.inputs_differed = False
        self.awaits_reduction = False
        self.contested: set[int] = set()  # the units of this pass that not all ranks wanted at once
        self.ever_contested = False
        self.serving = False

    def begin_forward(self, training: bool, args: Any, kwargs: Any) -> None:
        import torch

        if _in_backward():  # activation checkpointing around the whole model
            return
        self.phase, self.opened, self.contested = "forward", False, set()
        self.inputs = fingerprint(args, kwargs) if self.layout.risk is Risk.BY_INPUT else None
        self.awaits_reduction |= torch.is_grad_enabled()
        # Outside training, one rank alone may run a model whose weights are gathered, so wait for a collective.
        if training and torch.is_grad_enabled():
            self._open()

    def end_forward(self, output: Any) -> Any:
        if _in_backward():
            return output
        if self.phase != "forward" or not self.opened:
            self.phase = None
            return output
        self._finish(counts=not self.awaits_reduction)
        if not self.awaits_reduction:  # no backward pass will even out which units are gathered
            for index in self.contested:
                self.bystander.release(self.units[index])
        return _in_the_graph(output) if self.watch and self.inputs_differed else output

    def begin_backward(self) -> None:
        if self.phase != "backward":
            self.phase, self.opened, self.contested = "backward", True, set()

    def end_backward(self, reduced: bool) -> None:
        self._finish(counts=reduced)
        self.awaits_reduction = not reduced

    @property
    def negotiating(self) -> bool:
        return self.phase is not None and not self.serving and (self.watch > 0 or not self.opened)

    def wait_for_turn(self, index: int, action: Action) -> None:
        """Returns when every rank is about to join this collective."""
        if not self.opened:
            self._open()
        if self.watch:
            # Ranks that are busy off the main chain, or further back, go first: the others then wait for them once.
            size = len(self.units)
            self._negotiate((2 * action + self.layout.side[index]) * size + self._urgency(index))

    def _open(self) -> None:
        self.opened = True
        if self.inputs is not None:
            highest, lowest = self.peers.largest([self.inputs, -self.inputs])
            if highest != -lowest:
                self.inputs_differed = True
                self.watch = max(self.watch, WATCHED_PASSES + 1)

    def _finish(self, counts: bool) -> None:
        if self.watch:
            self._negotiate(_DONE)
            self.watch -= counts and not self.contested
        self.phase = None

    def _negotiate(self, wish: int) -> None:
        while True:
            winner, lowest = self.peers.largest([wish, -wish])
            kind, urgency = divmod(winner, len(self.units))
            index = self._urgency(urgency)
            if winner != -lowest:
                self.bystander.check(self.units[index])
                self.contested.add(index)
                self.ever_contested = True
                # If the arguments gave no warning this time, they will give none next time.
                self.watch = max(self.watch, WATCHED_PASSES) if self.inputs_differed else math.inf
            if winner == wish:
                return
            self.serving = True
            try:
                serve = self.bystander.gather if kind // 2 == Action.GATHER else self.bystander.reduce
                serve(self.units[index])
            finally:
                self.serving = False

    def _urgency(self, index: int) -> int:
        """Maps a unit's index to its urgency, and back."""
        return len(self.units) - 1 - index if self.phase == "forward" else index


def attach(shared: Any, units: list[Any], layout: Layout, peers: Peers | None, bystander: Bystander) -> None:
    """Give a model a lockstep if it needs one. `shared` is an object that all its units share."""
    if layout.risk is not Risk.NONE and len(units) > 1 and peers and peers.size > 1 and peers.can_talk():
        vars(shared)[_LOCKSTEP] = lockstep = Lockstep(units, layout, peers, bystander)
        for index, unit in enumerate(units):
            vars(unit)[_SEAT] = lockstep, index


def lockstep_of(shared: Any) -> Lockstep | None:
    return vars(shared).get(_LOCKSTEP)


def negotiating(unit: Any) -> bool:
    seat = vars(unit).get(_SEAT)
    return seat is not None and seat[0].negotiating


def wait_for_turn(unit: Any, action: Action) -> None:
    if negotiating(unit):
        lockstep, index = vars(unit)[_SEAT]
        lockstep.wait_for_turn(index, action)


def _in_backward() -> bool:
    import torch

    return torch._C._current_graph_task_id() != -1


def _in_the_graph(output: Any) -> Any:
    """A rank that skipped all that trains must still be able to call backward, and so join the others."""
    import torch
    from torch.distributed.utils import _apply_to_tensors

    found: list[bool] = []

    def look(tensor: Any) -> Any:
        found.append(tensor.requires_grad)
        return tensor

    def anchor(tensor: Any) -> Any:
        return tensor + tensor.new_zeros((), requires_grad=True) if tensor.is_floating_point() else tensor

    if not torch.is_grad_enabled():
        return output
    _apply_to_tensors(look, output)
    return output if any(found) else _apply_to_tensors(anchor, output)
