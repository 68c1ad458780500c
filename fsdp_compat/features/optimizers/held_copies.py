"""Gives an optimizer the shards, where `parameters()` had listed FSDP2's copies of them. Imports no torch."""

import weakref
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import announce
from fsdp_compat.features.generate.left_gathered import AFTER_EVAL, shards_behind_copies
from fsdp_compat.features.optimizers.step_hooks import StepWatch
from fsdp_compat.fsdp.events import live_units
from fsdp_compat.fsdp.param_groups import copies_of, stand_ins_of
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.units import is_fsdp2

_CHANGE = "an optimizer that was given gathered copies trains their shards"
# What the user has gathered may be meant to be stepped, and what is frozen may never be.
# For each optimizer, the shards by the ids of such copies.
_undecided: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()
_given_shards: "weakref.WeakSet[Any]" = weakref.WeakSet()


def give_shards(optimizer: Optimizer) -> None:
    """Call it when the optimizer has got another group."""
    groups = [group for unit in filter(is_fsdp2, live_units()) for group in param_groups(state_of(unit))]
    shards = {id(copy): shard for group in groups for copy, shard in stand_ins_of(group)}
    held = optimizer.param_groups[-1]["params"]
    if shards.keys().isdisjoint(map(id, held)):
        return
    # A shard that the optimizer has already would be stepped twice.
    known = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if optimizer in _given_shards and any(id(shards.get(id(parameter))) in known for parameter in held):
        optimizer.param_groups.pop()
        raise ValueError("A parameter is in more than one parameter group.")  # torch would have seen its copy twice
    shards = {key: shard for key, shard in shards.items() if id(shard) not in known}
    users = {id(copy) for group in groups for copy, _ in copies_of(group)} - shards_behind_copies().keys()
    for at, parameter in enumerate(held):
        if id(parameter) not in shards:
            continue
        if id(parameter) in users or not parameter.requires_grad:
            _undecided.setdefault(optimizer, {})[id(parameter)] = shards[id(parameter)]
            _steps.add(AFTER_EVAL, optimizer)
            marks.on_undo(AFTER_EVAL, optimizer, _forget)
        else:
            announce(AFTER_EVAL, _CHANGE)
            held[at] = shards[id(parameter)]
            _given_shards.add(optimizer)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Whichever of the two first has a gradient in a step is the one that the script trains."""
    if not (shards := _undecided.get(optimizer)):
        return
    for held in (group["params"] for group in optimizer.param_groups):
        for at, parameter in enumerate(held):
            if (shard := shards.get(id(parameter))) is None:
                continue
            if parameter.grad is None and shard.grad is not None:
                announce(AFTER_EVAL, _CHANGE)
                held[at] = shard
                optimizer.state.pop(parameter, None)
            if parameter.grad is not None or shard.grad is not None:
                del shards[id(parameter)]
    if not shards:
        _steps.finish(optimizer)


def _forget(optimizer: Optimizer) -> None:
    _undecided.pop(optimizer, None)
    _steps.remove(optimizer)


_steps = StepWatch[Any](_before_step)
