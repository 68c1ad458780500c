"""Learns which optimizers train a sharded model, and which of its weights they hold. Imports no torch at the top."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsdp_compat.engine.dispatch import Event
from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.features.optimizers.kinds import is_instance
from fsdp_compat.features.optimizers.table import live_optimizers, record_of
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.states import UnitState
from fsdp_compat.fsdp.tensors import is_shard

if TYPE_CHECKING:
    from fsdp_compat.fsdp.weights.index import Layout, Weight

Weights = dict[Any, list["Weight"]]  # by what the optimizer holds: one flat parameter stands for many
Subscriber = Callable[[Any], object]
_shards_added, _paired = Event(), Event()


def unwrapped(optimizer: Optimizer) -> Any:
    while is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def recording(subscribes: tuple[Event, Subscriber] | None = None) -> Wrap:
    """Return the target that enters each new optimizer in the table."""
    return Wrap("torch.optim.optimizer", "Optimizer.add_param_group", _add_param_group, subscribes=subscribes)


def when_shards_added(handler: Subscriber) -> Wrap:
    """The handler gets an optimizer that holds shards as it gains a group, which may be in its constructor."""
    return recording((_shards_added, handler))


def when_paired(handler: Subscriber) -> events.Targets:
    """The handler gets each optimizer that may step shards: before its first step, and maybe several times."""
    return recording((_paired, handler)), *events.first_use(_first_use)


def _add_param_group(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    record_of(optimizer)
    if any(map(is_shard, optimizer.param_groups[-1]["params"] or held_by(optimizer))):
        for handler in (*_shards_added.handlers, *_paired.handlers):
            handler(optimizer)


def _first_use(root: UnitState) -> None:
    for optimizer in live_optimizers():
        if record_of(optimizer).undecided or any(map(is_shard, held_by(optimizer))):
            for handler in _paired.handlers:
                handler(optimizer)


def weights_of(optimizer: Optimizer, *layouts: "Layout") -> Weights:
    """They come in the optimizer's order, and by default from every sharded model."""
    from fsdp_compat.fsdp.weights.index import Layout

    found: Weights = {}
    for layout in layouts or map(Layout, outermost_units()):
        own: Weights = {}
        for weight in layout.weights:
            own.setdefault(weight.tensor, []).append(weight)
        found = own | found
    return {parameter: found[parameter] for parameter in held_by(optimizer) if parameter in found}
