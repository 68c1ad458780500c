"""What lies under all patches: the record of units and their device, and the check that the patches are in place."""

from typing import Any

from fsdp_compat.engine import marks, this_process
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import devices, events, owners, tensor_table
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.units import inner, is_fsdp1

_checked: set[str] = set()  # since the last model's first use: the check is too slow to run for each unit


def _check_patches() -> None:
    if not _checked:
        _checked.add("patches")
        this_process.registry.warn_of_gaps()


def _record_unit(unit: Any) -> None:
    owners.record_owner(unit)
    if is_fsdp1(unit):
        marks.on_undo(BASE.id, inner(unit), owners.release_wrapper)
    tensor_table.clear_on_undo(BASE.id)


class _Tracked(Handler):
    """Its subscription gives every model its record."""

    @classmethod
    def start(cls, model: ShardedModel) -> None:
        _checked.clear()


BASE = Patch(
    id="the check of the patches",
    fixes="",
    symptom="",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.before_sharding(_check_patches),
        *events.unit_made(_record_unit),
        *events.state_made(devices.record_device),
        *events.each_model(_Tracked),
    ),
)
