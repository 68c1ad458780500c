"""Learns which optimizers train a sharded model, and which of its weights they hold. Imports no torch at the top."""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.features.optimizers.kinds import is_instance
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.states import UnitState
from fsdp_compat.fsdp.tensors import is_shard

if TYPE_CHECKING:
    from fsdp_compat.fsdp.weights.index import Layout, Weight

Weights = dict[Any, list["Weight"]]  # by what the optimizer holds: one flat parameter stands for many

_optimizers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# Those that are older than a model's shards, each with what awaits its first step.
early_optimizers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def live_optimizers() -> list[Any]:
    return list(_optimizers.values())


def is_early(optimizer: Any) -> bool:
    return bool(early_optimizers) and isinstance(optimizer, Hashable) and optimizer in early_optimizers


def unwrapped(optimizer: Any) -> Any:
    while is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def when_paired(handler: Callable[[Any], object]) -> events.Targets:
    """For each optimizer that may step shards, before its first step. It may be called again, and in a constructor."""

    def add_param_group(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        _optimizers[id(optimizer)] = optimizer
        if any(map(is_shard, optimizer.param_groups[-1]["params"] or held_by(optimizer))):
            handler(optimizer)

    def first_use(root: UnitState) -> None:
        for optimizer in live_optimizers():
            if any(map(is_shard, held_by(optimizer))) or (is_early(optimizer) and early_optimizers[optimizer]):
                handler(optimizer)

    return Wrap("torch.optim.optimizer", "Optimizer.add_param_group", add_param_group), *events.first_use(first_use)


def weights_of(optimizer: Any, *layouts: "Layout") -> Weights:
    """In the optimizer's order. By default from every sharded model."""
    from fsdp_compat.fsdp.weights.index import Layout

    found: Weights = {}
    for layout in layouts or map(Layout, outermost_units()):
        own: Weights = {}
        for weight in layout.weights:
            own.setdefault(weight.tensor, []).append(weight)
        found = own | found
    return {parameter: found[parameter] for parameter in held_by(optimizer) if parameter in found}
