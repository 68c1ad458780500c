"""Runs a sharded model for inference on borrowed weights, gathering each unit when it is called.

FSDP needs every rank to call the same units in the same order. A loan can lift that: before each gather the ranks vote
on which unit comes next, and a rank that has finished goes on voting, and so serving its shards, until all have.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.utils import _apply_to_tensors

from fsdp_compat.toolkit.lending.fsdp1 import Fsdp1Lender
from fsdp_compat.toolkit.lending.fsdp2 import Fsdp2Lender
from fsdp_compat.toolkit.lending.lender import Lender, eager, refuse_backward
from fsdp_compat.toolkit.overriding import ordinary_tensors, overriding
from fsdp_compat.toolkit.owners import LOAN, is_lent, state_of, units_around
from fsdp_compat.toolkit.roll_call import roll_call
from fsdp_compat.toolkit.units import is_fsdp1, units


def units_of(*models: Any) -> list[Any]:
    """One unit for each FSDP state in the trees that these models belong to, parents first."""
    tops = [(units_around(model) or [model])[-1] for model in models]
    return list({id(state_of(unit)): unit for top in tops for unit in units(top)}.values())


def loan_of(unit: Any) -> "Loan":
    return vars(state_of(unit))[LOAN]


class Loan:
    def __init__(
        self, found: Iterable[Any], apart: bool, keeps_all: bool = False, mixed_precision: bool = True
    ) -> None:
        """Covers the units that are not lent yet.

        With `apart`, the ranks need not keep in step. With `keeps_all`, call `gather_all` first; no collective follows.
        """
        with ordinary_tensors(), torch.no_grad():
            free = {id(state_of(unit)): unit for unit in found if not is_lent(state_of(unit))}
            self.lenders = [
                Fsdp1Lender(unit, mixed_precision) if is_fsdp1(unit) else Fsdp2Lender(unit, as_stock=not keeps_all)
                for unit in free.values()
            ]
        self._numbers = {id(lender.state): number for number, lender in enumerate(self.lenders)}
        self._users = [0] * len(self.lenders)
        self._gathered: set[int] = set()  # the units that must be gathered over the ranks, and now are
        self._in_collective = False
        self.keeps_all = keeps_all

        groups = list({id(group): group for lender in self.lenders for group in lender.shard_groups}.values())
        self._groups = groups
        teams = {frozenset(dist.get_process_group_ranks(group)) for group in groups}
        self.entangled = len(teams) > 1 or any(lender.entangled for lender in self.lenders)
        self.apart = apart and not self.entangled
        self.wants_lockstep = apart and self.entangled
        self._voters = groups[0] if groups and self.apart and not keeps_all else None

    def lender(self, unit: Any) -> Lender:
        return self.lenders[self._numbers[id(state_of(unit))]]

    def wait_for_peers(self, call: str, way_out: str) -> None:
        """Raise if a rank whose shards are needed never comes. Its next collective could be taken for one of these."""
        for group in self._groups:
            roll_call(call, way_out, group)

    def start(self) -> None:
        with ordinary_tensors(), torch.no_grad():
            for lender in self.lenders:
                lender.start()

    @contextlib.contextmanager
    def open(self) -> Iterator["Loan"]:
        self.start()
        trains = any(lender.trains for lender in self.lenders)
        with contextlib.ExitStack() as stack:
            for number, lender in enumerate(self.lenders):
                stack.enter_context(overriding(lender.state, {LOAN: self}))
                lender.step_in(stack)
                if self.keeps_all and lender.mute(stack):
                    continue  # a token's time goes into Python, so hooks on every block would show
                enter = eager(functools.partial(self._enter, number))
                leave = eager(functools.partial(self._after_forward, number, trains))
                for module in lender.modules:
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
            stack.callback(self._release_all)
            try:
                yield self
            except Exception:
                if not self._in_collective:
                    self._serve_others()
                raise
            self._serve_others()

    @contextlib.contextmanager
    def using(self, unit: Any) -> Iterator[None]:
        """Keep a unit gathered, for code that reads its weights without calling it."""
        number = self._numbers[id(state_of(unit))]
        try:
            self._enter(number)
            yield
        finally:
            self._leave(number)

    def gather_all(self) -> None:
        with ordinary_tensors(), torch.no_grad():
            for lender in self.lenders:
                lender.gather()

    def _enter(self, number: int, *_: Any) -> None:
        self._users[number] += 1
        lender = self.lenders[number]
        while not lender.held:
            if lender.shard_groups:
                self._gather_next(number)
            else:
                with ordinary_tensors(), torch.no_grad():
                    lender.gather()

    def _leave(self, number: int) -> None:
        self._users[number] -= 1
        lender = self.lenders[number]
        # One that took a collective goes at the next gather, when it is known that no other rank is in it.
        if not (self.keeps_all or self._users[number] or lender.stays or lender.shard_groups):
            with ordinary_tensors():
                lender.release()

    def _after_forward(self, number: int, trains: bool, module: Any, args: Any, output: Any) -> None:
        self._leave(number)
        if trains and torch.is_grad_enabled():  # stop a backward pass before it reaches FSDP's hooks
            _apply_to_tensors(_without_backward, output)

    def _gather_next(self, wanted: int | None) -> bool:
        """Free what no rank is in, and gather the first unit that a rank wants. False if none wants any."""
        self._in_collective = True
        with ordinary_tensors(), torch.no_grad():
            busy = {number for number in self._gathered if self._users[number] or self.lenders[number].stays}
            if self._voters:
                wanted, busy = self._vote(wanted, busy)
            for number in self._gathered - busy:
                self.lenders[number].release()
            self._gathered = busy
            if wanted is not None:
                self.lenders[wanted].gather()
                self._gathered.add(wanted)
        self._in_collective = False
        return wanted is not None

    def _vote(self, wanted: int | None, busy: set[int]) -> tuple[int | None, set[int]]:
        # The earliest unit wins, so a rank that is behind catches up and the ranks share their gathers again.
        count, held = len(self.lenders), sorted(self._gathered)
        ballot = [count if wanted is None else wanted, *(-(number in busy) for number in held)]
        tally = torch.tensor(ballot, dtype=torch.int32, device=self.lenders[0].device)
        dist.all_reduce(tally, op=dist.ReduceOp.MIN, group=self._voters)
        first, *in_use = tally.tolist()
        return (None if first == count else first), {number for number, used in zip(held, in_use, strict=True) if used}

    def _serve_others(self) -> None:
        while self._voters and self._gather_next(None):
            pass

    def _release_all(self) -> None:
        with ordinary_tensors():
            for lender in reversed(self.lenders):
                lender.release()


def _without_backward(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.grad_fn is not None:
        tensor.register_hook(refuse_backward)
    return tensor
