"""Ranks that run different units."""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.uneven_ranks.lockstep import IN_LOCKSTEP, Lockstep
from fsdp_compat.features.training.uneven_ranks.skipping import survey
from fsdp_compat.features.training.uneven_ranks.turns import Collective
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.passes.fsdp2_gradients import all_reduce_fully, complete_gradients, reduce_remaining, will_reduce
from fsdp_compat.fsdp.passes.skipped_units import (
    Fsdp1Shadow,
    Fsdp2Shadow,
    free_idle,
    reduce_leftover,
    reset_unfinished,
    will_gather,
    with_leftovers,
)
from fsdp_compat.fsdp.replicas import has_own_reduction
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import modules_of, param_groups, reduces_gradients
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_RUNTIME, FSDP2_GROUP


class Fsdp2Lockstep(Lockstep):
    fsdp = 2

    @classmethod
    def start(cls, model: ShardedModel) -> Lockstep | None:
        found = survey(model.module, [modules_of(group)[0] for group in model.groups])
        return cls.if_needed(model, found, Fsdp2Shadow(FSDP2_SKIPS.id))

    def before_backward_ends(self) -> None:
        if self.takes_turns:  # torch reduces the remaining units in this callback, and a rank is done only after those
            reduce_remaining(self.units)
        self.end_backward(reduced=all_reduce_fully(self.units))


def unshard(original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
    if (lockstep := Lockstep.of(group)) and will_gather(group):
        lockstep.wait_for_turn(group, Collective.GATHER)
        lockstep.record(group, Collective.GATHER)
    original(group, *args, **kwargs)


def post_backward(original: Original, group: Any, *args: Any) -> None:
    if lockstep := Lockstep.of(group):
        if lockstep.takes_turns and complete_gradients(group):
            lockstep.wait_for_turn(group, Collective.REDUCE)
        if will_reduce(group):
            lockstep.record(group, Collective.REDUCE)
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
        *events.each_model(Fsdp2Lockstep),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.unshard", unshard, demand=IN_LOCKSTEP),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward, demand=IN_LOCKSTEP),
    ),
)


class Fsdp1Lockstep(Lockstep):
    fsdp = 1

    @classmethod
    def start(cls, model: ShardedModel) -> Lockstep | None:
        states = list(filter(param_groups, model.states))
        return cls.if_needed(model, survey(model.module, states), Fsdp1Shadow(FSDP1_SKIPS.id, states))


class UnfinishedUnits(Handler):
    """A pass may skip a unit on all ranks alike, so this is also for models that need no lockstep."""

    fsdp = 1

    def before_backward_ends(self) -> None:
        reduces, _ = reduces_gradients(self.root)
        if reduces:
            for state in with_leftovers(self.model.states):
                announce(
                    FSDP1_SKIPS.id, "gradients from no_sync are reduced although the last batch skipped their unit"
                )
                reduce_leftover(state)
        if lockstep := Lockstep.of(self.root):
            lockstep.end_backward(reduced=reduces)
            assert isinstance(lockstep.shadow, Fsdp1Shadow)
            lockstep.shadow.hand_over()
        reset_unfinished(self.root)

    def after_backward(self) -> None:
        """SHARD_GRAD_OP leaves a unit gathered if its backward did not run here. After the step that would be stale."""
        if reduces_gradients(self.root)[0]:
            lockstep = Lockstep.of(self.root)
            free_idle(self.root, frozen_too=bool(lockstep and lockstep.ranks_have_diverged))


def all_gather(original: Original, handle: Any, *args: Any) -> Any:
    if lockstep := Lockstep.of(handle):
        lockstep.wait_for_turn(handle, Collective.GATHER)
        lockstep.record(handle, Collective.GATHER)
    return original(handle, *args)


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    if (lockstep := Lockstep.of(handle)) and not has_own_reduction(state):  # which may send nothing
        lockstep.wait_for_turn(handle, Collective.REDUCE)
        lockstep.record(handle, Collective.REDUCE)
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
    upstream="https://github.com/huggingface/transformers/issues/37186",
    collective=(
        "none for a transformers model with one chain of blocks; in others, one small all-reduce before each of FSDP's "
        "own in the first three steps and while ranks run different units, and otherwise only meetings in the store"
    ),
    targets=(
        *events.each_model(Fsdp1Lockstep),
        *events.each_model(UnfinishedUnits),
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad, demand=IN_LOCKSTEP),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad, demand=IN_LOCKSTEP),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._all_gather_flat_param", all_gather, demand=IN_LOCKSTEP),
    ),
)
