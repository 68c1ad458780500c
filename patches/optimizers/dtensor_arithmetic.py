"""Arithmetic that older torch gets wrong on FSDP2's shards, as an optimizer of the user's own does it."""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.dtensor_calls import adds_to_unreduced_norm, put_arguments, scalar_arguments
from fsdp_compat.fsdp.units import is_fsdp1

DISPATCH = "torch.distributed.tensor._dispatch", "torch.distributed._tensor._dispatch"
POINTWISE = "torch.distributed.tensor._ops._pointwise_ops", "torch.distributed._tensor.ops.pointwise_ops"
HAS_FSDP2_UNITS = Demand()


def unit_made(unit: Any) -> None:
    if not is_fsdp1(unit):
        HAS_FSDP2_UNITS.turn_on()


def redistribute_arguments(original: Original, call: Any, /, *args: Any, **kwargs: Any) -> None:
    given = scalar_arguments(call)
    original(call, *args, **kwargs)
    if any(call.local_args[at] is not value and call.local_args[at] != value for at, value in given.items()):
        announce(STALE_SCALARS.id, "an operation on DTensors takes its own numbers, and not an earlier call's")
    put_arguments(call, given)


STALE_SCALARS = Patch(
    id="stale-scalars",
    fixes="an operation on DTensors uses the numbers that it is given",
    symptom="A hand-written Muon gives NaN under FSDP2, or `lr * norm` ignores the schedule",
    cause="""
        torch caches how an operation's DTensors must be redistributed, and takes the other arguments from that cache
        too. So `2 * gram` after `-5 * gram` multiplies by -5, if `gram` has yet to be reduced. Delete this patch when
        torch 2.8 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4", "2.9")},
    upstream="https://github.com/pytorch/pytorch/pull/159289",
    targets=(
        *events.unit_made(unit_made),
        Wrap(DISPATCH, "OpDispatcher.redistribute_local_args", redistribute_arguments, demand=HAS_FSDP2_UNITS),
    ),
)


def pointwise_strategy(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch caches the answer, so a settled step does not come here."""
    if any(adds_to_unreduced_norm(schema) for schema in args if hasattr(schema, "args_schema")):
        announce(NORM_PLUS_NUMBER.id, "a DTensor's norm is reduced over the ranks before anything is added to it")
        kwargs.pop("linearity", None)
    return original(*args, **kwargs)


NORM_PLUS_NUMBER = Patch(
    id="norm-plus-number",
    fixes="`norm() + eps`, and a sum of norms, of FSDP2's shards are one process's",
    symptom="LAMB or LARS of your own trains differently under FSDP2",
    cause="""
        A DTensor's norm stays each rank's own until something needs its value. torch treats it as it does a pending
        sum, so it adds to each rank's norm and takes the norm of those afterwards. Delete this patch when torch 2.10
        is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4", "2.11")},
    collective="a norm is reduced where something is added to it, and not later",
    upstream="https://github.com/pytorch/pytorch/issues/149768",
    targets=(
        *events.unit_made(unit_made),
        Wrap(POINTWISE, "pointwise_strategy", pointwise_strategy, demand=HAS_FSDP2_UNITS),
    ),
)
