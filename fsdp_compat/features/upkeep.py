"""What lies under all patches: the record of units and their device, and the check that the patches are in place."""

from typing import Any

from fsdp_compat.engine import running
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import devices, events, owners

_checked: set[str] = set()  # since the last model's first use: the check is too slow to run for each unit


def _init_accelerator(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """A Trainer makes one too. Other libraries have replaced their functions by now, and none of those has run."""
    original(accelerator, *args, **kwargs)
    if accelerator.distributed_type == "FSDP":
        _checked.clear()
        running.registry.wrap_displaced()


def _check_patches() -> None:
    if not _checked:
        _checked.add("patches")
        running.registry.wrap_displaced()
        running.registry.warn_of_gaps()


BASE = Patch(
    id="the check of the patches",
    fixes="",
    symptom="",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.__init__", _init_accelerator, when={"accelerate": Range()}),
        *events.before_sharding(_check_patches),
        *events.unit_made(owners.record_owner),
        *events.state_made(devices.record_device),
        *events.first_use(lambda root: _checked.clear()),
    ),
)
