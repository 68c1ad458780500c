"""What lies under all patches: the record of units and their device, and the check that the patches are in place."""

from fsdp_compat.engine import running
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import devices, events, owners

_checked: set[str] = set()  # since the last model's first use: the check is too slow to run for each unit


def _check_patches() -> None:
    if not _checked:
        _checked.add("patches")
        running.registry.warn_of_gaps()


BASE = Patch(
    id="the check of the patches",
    fixes="",
    symptom="",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.before_sharding(_check_patches),
        *events.unit_made(owners.record_owner),
        *events.state_made(devices.record_device),
        *events.first_use(lambda root: _checked.clear()),
    ),
)
