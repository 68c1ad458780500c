"""Ranks that run different units."""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.uneven_ranks.lockstep import (
    Action,
    attach,
    following_passes,
    is_watched,
    lockstep_of,
    negotiating,
    record,
    wait_for_turn,
)
from fsdp_compat.features.training.uneven_ranks.skipping import survey
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.passes.fsdp2_gradients import complete_gradients, missing_gradients, will_reduce
from fsdp_compat.fsdp.passes.skipped_units import (
    Fsdp1Shadow,
    Fsdp2Shadow,
    free_idle,
    has_leftover,
    reduce_leftover,
    reset_unfinished,
    will_gather,
)
from fsdp_compat.fsdp.replicas import has_own_reduction
from fsdp_compat.fsdp.states import (
    UnitState,
    groups_under,
    modules_of,
    param_groups,
    reduces_gradients,
    stage_of,
    states_under,
)
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_RUNTIME, FSDP2_GROUP


def fsdp2_first_use(root: UnitState) -> None:
    layout = survey(modules_of(root)[0], [modules_of(group)[0] for group in groups_under(root)])
    attach(root, layout, Fsdp2Shadow(FSDP2_SKIPS.id))


def fsdp2_end_backward(state: UnitState) -> None:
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


FSDP2_SKIPS = Patch(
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
    cause="""
        FSDP2 gathers and reduces a unit only on the ranks that run it. A rank whose batch has no image skips the
        vision tower, and goes on to collectives that the others have not reached. The job hangs, or pairs up the
        wrong buffers. Here such a rank joins the collectives of the units that it skips. If nothing gave warning of
        that, the ranks find out after the pass and stop. Delete this patch when FSDP2 copes with units that only some
        ranks run.
    """,
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"torch": Range("2.4")},
    collective=(
        "none for a transformers model with one chain of blocks; in others, one small all-reduce before each of FSDP's "
        "own in the first three steps and while ranks run different units, and otherwise only meetings in the store"
    ),
    upstream="https://github.com/pytorch/torchtitan/pull/4777",
    targets=(
        *events.first_use(fsdp2_first_use, only=2),
        *following_passes(fsdp=2),
        *events.before_backward_ends(fsdp2_end_backward, only=2),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.unshard", unshard),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward),
    ),
)


def fsdp1_first_use(root: UnitState) -> None:
    states = list(filter(param_groups, states_under(root)))
    attach(root, survey(modules_of(root)[0], states), Fsdp1Shadow(FSDP1_SKIPS.id, states))


def fsdp1_end_backward(root: UnitState) -> None:
    reduces, _ = reduces_gradients(root)
    for state in filter(has_leftover, states_under(root) if reduces else ()):
        announce(FSDP1_SKIPS.id, "gradients from no_sync are reduced although the last batch skipped their unit")
        reduce_leftover(state)
    if lockstep := lockstep_of(root):
        lockstep.end_backward(reduced=reduces)
        assert isinstance(lockstep.shadow, Fsdp1Shadow)
        lockstep.shadow.hand_over()
    reset_unfinished(root)


def after_backward(root: UnitState) -> None:
    """SHARD_GRAD_OP leaves a unit gathered if its backward did not run here. After the step that would be stale."""
    if reduces_gradients(root)[0]:
        lockstep = lockstep_of(root)
        free_idle(root, frozen_too=bool(lockstep and lockstep.ever_contested))


def all_gather(original: Original, handle: Any, *args: Any) -> Any:
    wait_for_turn(handle, Action.GATHER)
    record(handle, Action.GATHER)
    return original(handle, *args)


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    if not has_own_reduction(state):  # which may send nothing
        wait_for_turn(handle, Action.REDUCE)
        record(handle, Action.REDUCE)
    original(state, handle)


FSDP1_SKIPS = Patch(
    id="skipped-units-fsdp1",
    fixes="an FSDP1 rank may skip units that others run, such as the vision tower or an expert",
    symptom="A vision-language job hangs under FSDP1 when one rank's batch has no image",
    signatures=(r"Forward order differs across ranks",),
    needs=("unused-parameters-fsdp1",),
    after=(
        "unhooked-outputs",
        "stale-after-eval",
        "replicas-start-apart",
    ),
    cause="""
        FSDP1 gathers and reduces a unit only on the ranks that run it. A rank whose batch has no image skips the
        vision tower, and goes on to collectives that the others have not reached. The job hangs, or pairs up the
        wrong buffers. Here such a rank joins the collectives of the units that it skips. If nothing gave warning of
        that, the ranks find out after the pass and stop. FSDP1 also never reduces a gradient from `no_sync` if the
        last batch of the step skips its unit. Delete this patch when FSDP1 is no longer supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"torch": Range()},
    collective=(
        "none for a transformers model with one chain of blocks; in others, one small all-reduce before each of FSDP's "
        "own in the first three steps and while ranks run different units, and otherwise only meetings in the store"
    ),
    targets=(
        *events.first_use(fsdp1_first_use, only=1),
        *following_passes(fsdp=1),
        *events.before_backward_ends(fsdp1_end_backward, only=1),
        *events.after_backward(after_backward, only=1),
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._all_gather_flat_param", all_gather),
    ),
)
