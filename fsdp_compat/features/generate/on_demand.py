"""Runs a sharded model for inference on whole copies of its weights, gathering each unit when it is called.

FSDP needs every rank to call the same units in the same order. `Gathering` can lift that: the ranks
vote on which units come next, and a rank that has finished goes on voting, and so serving its shards, until all have.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.overriding import ordinary_tensors, overriding
from fsdp_compat.features.generate.left_gathered import left_gathered
from fsdp_compat.features.weights.forward_edits import ForwardEdits
from fsdp_compat.features.weights.part_calls import WholePasses
from fsdp_compat.fsdp.gathered.base import UnitCopy, eager, refuse_backward
from fsdp_compat.fsdp.gathered.fsdp1 import Fsdp1Copy
from fsdp_compat.fsdp.gathered.fsdp2 import Fsdp2Copy
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.states import (
    GATHERING,
    ParamGroup,
    UnitState,
    fsdp_version,
    is_root,
    param_groups,
    runs_on_copy,
    stage_of,
    state_of,
)
from fsdp_compat.fsdp.tensors import map_tensors
from fsdp_compat.fsdp.units import is_fsdp1, units
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks
from fsdp_compat.ranks.votes import maximize


def units_of(*models: Any) -> list[Any]:
    """One unit for each FSDP state in the trees that these models belong to, parents first."""
    tops = [(units_around(model) or [model])[-1] for model in models]
    return list({id(state_of(unit)): unit for top in tops for unit in units(top)}.values())


def gathering_of(unit: Any) -> "Gathering":
    return vars(state_of(unit))[GATHERING]


class Gathering:
    def __init__(
        self, found: Iterable[Any], apart: bool, keeps_all: bool = False, mixed_precision: bool = True
    ) -> None:
        """Covers the units that do not run on a copy yet.

        With `apart`, the ranks need not keep in step. With `keeps_all`, call `gather_all` first; no collective follows.
        """
        with ordinary_tensors(), torch.no_grad():
            free = {id(state_of(unit)): unit for unit in found if not runs_on_copy(state_of(unit))}
            left = set() if keeps_all else {handle for unit in free.values() for handle in _left_by_fsdp1(unit)}
            is_edited = keeps_all and not mixed_precision
            self.copies = [
                Fsdp1Copy(unit, mixed_precision, not left.isdisjoint(param_groups(unit)), is_edited)
                if is_fsdp1(unit)
                else Fsdp2Copy(unit, not keeps_all, _refresh, mixed_precision)
                for unit in free.values()
            ]
        self._numbers = {id(copy.state): number for number, copy in enumerate(self.copies)}
        self._users = [0] * len(self.copies)
        self._gathered: set[int] = set()  # the units that must be gathered over the ranks, and now are
        self._in_collective = False
        self._order: list[int] = []  # of the gathers since the last round began; the same on every rank
        self._round: collections.deque[int] = collections.deque()  # those that are agreed and still to come
        self._kept_to_round = True
        self.keeps_all = keeps_all

        groups = list({id(group): group for copy in self.copies for group in copy.shard_groups}.values())
        self._groups = groups
        teams = {frozenset(dist.get_process_group_ranks(group)) for group in groups}
        self.entangled = len(teams) > 1 or any(copy.entangled for copy in self.copies)
        # Local experts exchange tokens in every pass. Whoever asks for all the weights at once has none.
        self.entangled |= bool(groups) and not keeps_all and any(copy.has_own_parts for copy in self.copies)
        self.apart = apart and not self.entangled
        self.wants_lockstep = apart and self.entangled
        self._voters = groups[0] if groups and self.apart and not keeps_all else None

    def copy_of(self, unit: Any) -> UnitCopy:
        return self.copies[self._numbers[id(state_of(unit))]]

    def wait_for_peers(self, call: str, way_out: str) -> None:
        """Raise if a rank whose shards are needed never comes. Its next collective could be taken for one of these."""
        for group in self._groups:
            wait_for_all_ranks(call, way_out, group)

    def start(self) -> None:
        with ordinary_tensors(), torch.no_grad():
            for copy in self.copies:
                copy.start()

    @contextlib.contextmanager
    def open(self, keeps_edits: bool = True) -> Iterator["Gathering"]:
        self.start()
        trains = any(copy.trains for copy in self.copies)
        with contextlib.ExitStack() as stack:
            for number, copy in enumerate(self.copies):
                stack.enter_context(overriding(copy.state, {GATHERING: self}))
                if fsdp_version(copy.state) == 2 and is_root(copy.state):
                    left_gathered(copy.state).begin_pass()
                    stack.callback(left_gathered(copy.state).end_pass)
                    if not self.keeps_all:
                        stack.callback(left_gathered(copy.state).free_as_a_pass_would)
                    if edits := ForwardEdits.of(copy.state):
                        stack.callback(edits.watch_what_is_left)
                if is_root(copy.state) and (passes := WholePasses.of(copy.state)):  # every part gathers for itself here
                    passes.take_off()
                    stack.callback(passes.put_back)
                if keeps_edits and not copy.keeps_edits and (edits := ForwardEdits.of(copy.state)):
                    copy.on_gathered = edits.for_own_copies(copy.state)
                copy.step_in(stack)
                if self.keeps_all and copy.mute(stack):
                    continue  # a token's time goes into Python, so hooks on every block would show
                enter = eager(functools.partial(self._enter, number))
                leave = eager(functools.partial(self._leave, number))
                guard = eager(functools.partial(_guard_output, copy.state))
                for module in copy.modules:
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))  # after the user's
                    if trains:
                        stack.enter_context(module.register_forward_hook(guard, prepend=True))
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
            for copy in self.copies:
                copy.gather()

    def _enter(self, number: int, *_: Any) -> None:
        self._users[number] += 1
        copy = self.copies[number]
        while not copy.held:
            if copy.shard_groups:
                self._gather_next(number)
            else:
                with ordinary_tensors(), torch.no_grad():
                    copy.gather()

    def _leave(self, number: int, *_: Any) -> None:
        self._users[number] -= 1
        copy = self.copies[number]
        # One that took a collective goes at the next gather, since this rank may call it again before.
        if not (self.keeps_all or self._users[number] or copy.stays or copy.shard_groups):
            with ordinary_tensors():
                copy.release()

    def _gather_next(self, wanted: int | None) -> bool:
        """Free what this rank is not in, and gather the unit that comes next on all. False if none wants any."""
        self._in_collective = True
        with ordinary_tensors(), torch.no_grad():
            number = self._agree(wanted) if self._voters else wanted
            busy = {held for held in self._gathered if self._users[held] or self.copies[held].stays}
            for held in self._gathered - busy:
                self.copies[held].release()
            self._gathered = busy
            if number is not None:
                if number in busy:
                    self.copies[number].serve()
                else:
                    self.copies[number].gather()
                self._gathered.add(number)
        self._in_collective = False
        return number is not None

    def _agree(self, wanted: int | None) -> int | None:
        """A vote waits for the device. So one that comes round to a unit again holds for the whole round, a token."""
        if not self._round:
            count = len(self.copies)
            # The earliest unit wins, so a rank that is behind catches up and the ranks share their gathers again.
            ballot = [-(count if wanted is None else wanted), not self._kept_to_round]
            tally = maximize(torch.tensor(ballot, device=self.copies[0].device), [self._voters]).tolist()
            first, all_kept_to_it = -tally[0], not tally[1]
            if first == count:
                return None
            seen = self._order if all_kept_to_it else []
            self._round = collections.deque(seen[seen.index(first) :] if first in seen else [first])
            self._order, self._kept_to_round = (list(self._round) if first in seen else [*seen, first]), True
            return self._round.popleft()
        self._kept_to_round &= wanted in (None, self._round[0])
        return self._round.popleft()

    def _serve_others(self) -> None:
        while self._voters and self._gather_next(None):
            pass

    def _release_all(self) -> None:
        with ordinary_tensors():
            for copy in reversed(self.copies):
                copy.release()


def _refresh(root: UnitState) -> None:
    left_gathered(root).refresh()


def _left_by_fsdp1(unit: Any) -> list[ParamGroup]:
    """What an evaluation has left gathered under this root. Gathering it again would hold the model twice."""
    if not is_fsdp1(unit) or not is_root(unit):
        return []
    _refresh(unit)
    return left_gathered(unit).groups


def _guard_output(state: UnitState, module: Module, args: Any, output: Any) -> None:
    """Stop a backward pass before it reaches FSDP's hooks, if there are any, or else weights that are freed."""
    if torch.is_grad_enabled():
        has_hooks = fsdp_version(state) == 2 or stage_of(state) == "FORWARD_BACKWARD"
        stop = refuse_backward if has_hooks else functools.partial(_refuse_once_freed, state)
        map_tensors(functools.partial(_hook_backward, stop), output)


def _refuse_once_freed(state: UnitState, _: torch.Tensor) -> None:
    """Until then the inputs may get gradients. The weights refuse theirs."""
    if not runs_on_copy(state) and stage_of(state) != "SUMMON_FULL_PARAMS":
        refuse_backward()


def _hook_backward(hook: Callable[..., None], tensor: torch.Tensor) -> torch.Tensor:
    if tensor.grad_fn is not None:
        tensor.register_hook(hook)
    return tensor
