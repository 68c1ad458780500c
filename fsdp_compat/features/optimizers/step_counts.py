"""Gives a weight in a flat parameter a step count of its own, once some step has left it out.

Adam corrects its moments by the number of steps, and keeps one number for all of a flat parameter. So a step that
reaches such a weight runs on views of the flat parameter, cut at that weight.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.features.optimizers import kinds
from fsdp_compat.features.optimizers.step_hooks import Hook
from fsdp_compat.features.optimizers.table import record_of
from fsdp_compat.fsdp.optimizers import bare_step, replacing_hooks, stand_in
from fsdp_compat.fsdp.tensors import version_of

_COUNTING = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam)
State = dict[str, Any]


@dataclasses.dataclass
class _Lagging:
    span: slice
    counts: State  # the scalars of its state; none before its first step
    was_edited: Any  # a flag on the device: the script gave it a gradient, so its unit's count has applied


class StepCounts:
    """Those of one flat parameter in one optimizer."""

    def __init__(self) -> None:
        self.lagging: dict[int, _Lagging] = {}  # by where they start
        self._left_out: list[_Lagging] = []  # by the coming step
        self._unit_count: Any = None
        self._unit_version: int | None = None

    def expect(self, state: State, left_out: list[tuple[slice, Tensor]]) -> None:
        """Learn which spans the coming step leaves out, and whether the script has given each a gradient."""
        count = state.get("step")
        if count is not self._unit_count or _version(count) != self._unit_version:  # it has been loaded or reset
            self.lagging.clear()
        self._left_out = [
            _Lagging(span, {} if span.start in self.lagging else _copy_of_counts(state), edited)
            for span, edited in left_out
        ]

    def due(self) -> list[_Lagging]:
        """List those that the coming step reaches, in their order."""
        skipped = {weight.span.start for weight in self._left_out}
        return [self.lagging[start] for start in sorted(self.lagging) if start not in skipped]

    def after_step(self, state: State) -> None:
        for now in self._left_out:
            weight = self.lagging.setdefault(now.span.start, now)
            weight.was_edited = now.was_edited if weight.was_edited is None else weight.was_edited | now.was_edited
        self._unit_count, self._left_out = state.get("step"), []
        self._unit_version = _version(self._unit_count)


def _version(count: Any) -> int | None:
    return version_of(count) if torch.is_tensor(count) else None


def counts_of(optimizer: Optimizer, parameter: Tensor) -> StepCounts | None:
    """There are none unless one of torch's Adam family does the update."""
    if kinds.updating_class(optimizer) not in _COUNTING:
        return None
    return record_of(optimizer).step_counts.setdefault(parameter, StepCounts())


def counting_hooks(own_class: type, kind: type) -> tuple[Hook, Hook]:
    has_closure = False  # its backward pass has yet to show what is left out

    def plan(optimizer: Optimizer) -> Callable[[], None] | None:
        table = record_of(optimizer).step_counts
        is_needed = any(counts.lagging if has_closure else counts.due() for counts in table.values())
        return functools.partial(_step_in_pieces, optimizer, table) if is_needed else None

    replace, update = replacing_hooks(own_class, kind, plan)

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        nonlocal has_closure
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        return replace(optimizer, args, kwargs)

    def after(optimizer: Optimizer, *_: Any) -> None:
        update()
        for parameter, counts in record_of(optimizer).step_counts.items():
            counts.after_step(optimizer.state.get(parameter, {}))

    return before, after


@torch.no_grad()
def _step_in_pieces(optimizer: Optimizer, by_parameter: dict[Any, StepCounts]) -> None:
    """Do the optimizer's update. Nothing is copied but the counts."""
    cut = stand_in(optimizer, {})
    first_steps = []
    for group, own_group in zip(cut.param_groups, optimizer.param_groups, strict=True):
        for parameter in filter(lambda parameter: parameter.grad is not None, own_group["params"]):
            state = optimizer.state[parameter]
            if not (due := _really_due(by_parameter.get(parameter))):
                group["params"].append(parameter)
                cut.state[parameter] = state
                continue
            for piece, piece_state in _pieces(parameter, state, due):
                group["params"].append(piece)
                cut.state[piece] = piece_state
            first_steps += [(weight, state) for weight in due if "step" not in weight.counts]
    bare_step(kinds.updating_class(optimizer), cut)
    for weight, state in first_steps:
        for name in _moments(weight.counts):
            state[name][weight.span] = weight.counts.pop(name)


def _really_due(counts: StepCounts | None) -> list[_Lagging]:
    if counts is None:
        return []
    for weight in counts.due():
        if weight.was_edited:  # waits for the device, in the first step after those that left it out
            del counts.lagging[weight.span.start]
        weight.was_edited = None
    return counts.due()


def _pieces(parameter: Any, state: State, due: list[_Lagging]) -> list[tuple[Tensor, State]]:
    moments = _moments(state)

    def view(span: slice, counts: State) -> tuple[Tensor, State]:
        piece = parameter.detach()[span]
        piece.grad = parameter.grad[span]
        if not counts:  # the optimizer makes its state, in the very dict that it is given
            return piece, counts
        return piece, counts | {name: moment[span] for name, moment in moments.items()}

    # The unit's own count goes on, in step with the other ranks', even if nothing else is left of this shard.
    counter = parameter.new_zeros(1)
    counter.grad = parameter.grad.new_zeros(1)
    pieces = [(counter, state | {name: moment.new_zeros(1) for name, moment in moments.items()})]
    start = 0
    for weight in due:
        if start < weight.span.start:
            pieces.append(view(slice(start, weight.span.start), _copy_of_counts(state)))
        pieces.append(view(weight.span, weight.counts))
        start = weight.span.stop
    if start < len(parameter):
        pieces.append(view(slice(start, None), _copy_of_counts(state)))
    return pieces


def _moments(state: State) -> State:
    return {name: value for name, value in state.items() if torch.is_tensor(value) and value.dim()}


def _copy_of_counts(state: State) -> State:
    return {name: value.clone() for name, value in state.items() if torch.is_tensor(value) and not value.dim()}
