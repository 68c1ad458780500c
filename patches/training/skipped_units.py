"""FSDP2 gathers and reduces a unit only on the ranks that run it.

A rank whose batch has no image skips the vision tower, and goes on to collectives that the others have not reached. The
job hangs, or pairs up the wrong buffers. Here such a rank joins the collectives of the units that it skips. If nothing
gave warning of that, the ranks find out after the pass and stop. Delete this patch when FSDP2 copes with units that
only some ranks run.
"""

from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.uneven_ranks.lockstep import (
    Action,
    attach,
    following_passes,
    is_watched,
    lockstep_of,
    negotiating,
    record,
    wait_for_turn,
)
from fsdp_compat.features.uneven_ranks.skipping import survey
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.fsdp2_gradients import complete_gradients, missing_gradients, will_reduce
from fsdp_compat.fsdp.shadowing import Fsdp2Shadow, will_gather
from fsdp_compat.fsdp.states import UnitState, groups_under, modules_of, stage_of
from fsdp_compat.fsdp.targets import FSDP2_GROUP


def first_use(root: UnitState) -> None:
    layout = survey(modules_of(root)[0], [modules_of(group)[0] for group in groups_under(root)])
    attach(root, layout, Fsdp2Shadow(PATCH.id))


def end_backward(state: UnitState) -> None:
    if lockstep := lockstep_of(state):
        groups: list[Any] = lockstep.units
        # torch reduces the remaining units in this callback, and a rank is done only after those.
        for group in groups if lockstep.negotiating else ():
            if stage_of(group) != "POST_BACKWARD" and missing_gradients(group) is not None:
                group.post_backward()
        lockstep.end_backward(reduced=all(group.reduce_grads and group.all_reduce_grads for group in groups))


def unshard(original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
    if is_watched(group) and will_gather(group):
        wait_for_turn(group, Action.GATHER)
        record(group, Action.GATHER)
    original(group, *args, **kwargs)


def post_backward(original: Original, group: Any, *args: Any) -> None:
    if negotiating(group) and complete_gradients(group):
        wait_for_turn(group, Action.REDUCE)
    if is_watched(group) and will_reduce(group):
        record(group, Action.REDUCE)
    original(group, *args)


PATCH = Patch(
    id="skipped-units",
    fixes="an FSDP2 rank may skip units that others run, such as the vision tower or an expert",
    symptom="A vision-language job hangs under FSDP2 when one rank's batch has no image",
    needs=("unused-parameters",),
    after=(
        "unhooked-outputs",
        "stale-after-eval",
        "inference-mode",
        "replicas-start-apart",
    ),
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"torch": Range("2.4")},
    collective=(
        "none for a transformers model with one chain of blocks; in others, one small all-reduce before each of FSDP's "
        "own in the first three steps and while ranks run different units, and otherwise only meetings in the store"
    ),
    upstream="https://github.com/pytorch/torchtitan/pull/4777",
    targets=(
        *events.first_use(first_use, only=2),
        *following_passes(fsdp=2),
        *events.before_backward_ends(end_backward, only=2),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.unshard", unshard),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward),
    ),
)
