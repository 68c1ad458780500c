"""Older torch caches how an operation's DTensors must be redistributed, and takes its numbers from that cache too.

So `2 * gram` after `-5 * gram` multiplies by -5, if `gram` has yet to be reduced. An optimizer of the user's own meets
that on FSDP2's shards. Delete this patch when torch 2.8 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.dtensor_calls import put_arguments, scalar_arguments
from fsdp_compat.fsdp.units import is_fsdp1

DISPATCH = "torch.distributed.tensor._dispatch", "torch.distributed._tensor._dispatch"
HAS_FSDP2_UNITS = Demand()


def unit_made(unit: Any) -> None:
    if not is_fsdp1(unit):
        HAS_FSDP2_UNITS.turn_on()


def redistribute_arguments(original: Original, call: Any, /, *args: Any, **kwargs: Any) -> None:
    given = scalar_arguments(call)
    original(call, *args, **kwargs)
    if any(call.local_args[at] is not value and call.local_args[at] != value for at, value in given.items()):
        announce(PATCH.id, "an operation on DTensors takes its own numbers, and not an earlier call's")
    put_arguments(call, given)


PATCH = Patch(
    id="stale-scalars",
    fixes="an operation on DTensors uses the numbers that it is given",
    symptom="A hand-written Muon gives NaN under FSDP2, or `lr * norm` ignores the schedule",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4", "2.9")},
    upstream="https://github.com/pytorch/pytorch/pull/159289",
    targets=(
        *events.unit_made(unit_made),
        Wrap(DISPATCH, "OpDispatcher.redistribute_local_args", redistribute_arguments, demand=HAS_FSDP2_UNITS),
    ),
)
