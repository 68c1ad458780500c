"""All that this package knows about each optimizer. Nothing of it is kept on the optimizer. Imports no torch."""

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any

from fsdp_compat.engine.library_types import Optimizer

if TYPE_CHECKING:
    from fsdp_compat.features.optimizers.early import Undecided
    from fsdp_compat.features.optimizers.step_counts import StepCounts
    from fsdp_compat.features.optimizers.whole_step import Examined


@dataclasses.dataclass(eq=False)
class OptimizerRecord:
    """It must not keep its optimizer alive."""

    optimizer: "weakref.ref[Any]"
    hooks: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # the handles of step hooks, by patch id
    is_early: bool = False  # it is older than a model's shards
    undecided: "Undecided | None" = None  # an early one that holds parameters which have been sharded since
    examined: "Examined | None" = None  # one that needs whole parameters
    awaits_watch: bool = False  # one of unknown needs
    is_watched: bool = False  # its first step is or has been watched
    has_checked_groups: bool = False
    step_counts: dict[Any, "StepCounts"] = dataclasses.field(default_factory=dict)  # by flat parameter


_records: dict[int, OptimizerRecord] = {}  # by id, since an optimizer need not be hashable


def record_of(optimizer: Optimizer) -> OptimizerRecord:
    key = id(optimizer)
    if key not in _records:
        _records[key] = OptimizerRecord(weakref.ref(optimizer, lambda _: _records.pop(key, None)))
    return _records[key]


def live_optimizers() -> list[Any]:
    """List them in the order of their making."""
    return [optimizer for record in list(_records.values()) if (optimizer := record.optimizer()) is not None]


def is_early(optimizer: Optimizer) -> bool:
    return id(optimizer) in _records and record_of(optimizer).is_early


def undecided_optimizers() -> list[tuple[Any, "Undecided"]]:
    return [(optimizer, undecided) for optimizer in live_optimizers() if (undecided := record_of(optimizer).undecided)]
