"""FSDP1 gathers and reduces a unit only on the ranks that run it.

A rank whose batch has no image skips the vision tower, and goes on to collectives that the others have not reached. The
job hangs, or pairs up the wrong buffers. Here such a rank joins the collectives of the units that it skips. If nothing
gave warning of that, the ranks find out after the pass and stop. FSDP1 also never reduces a gradient from `no_sync` if
the last batch of the step skips its unit. Delete this patch when FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.uneven_ranks.lockstep import (
    Action,
    attach,
    following_passes,
    lockstep_of,
    record,
    wait_for_turn,
)
from fsdp_compat.features.uneven_ranks.skipping import survey
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.replicas import has_own_reduction
from fsdp_compat.fsdp.shadowing import Fsdp1Shadow, free_idle, has_leftover, reduce_leftover, reset_unfinished
from fsdp_compat.fsdp.states import UnitState, modules_of, param_groups, reduces_gradients, states_under
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_RUNTIME


def first_use(root: UnitState) -> None:
    states = list(filter(param_groups, states_under(root)))
    attach(root, survey(modules_of(root)[0], states), Fsdp1Shadow(PATCH.id, states))


def end_backward(root: UnitState) -> None:
    reduces, _ = reduces_gradients(root)
    for state in filter(has_leftover, states_under(root) if reduces else ()):
        announce(PATCH.id, "gradients from no_sync are reduced although the last batch skipped their unit")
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


PATCH = Patch(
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
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"torch": Range()},
    collective=(
        "none for a transformers model with one chain of blocks; in others, one small all-reduce before each of FSDP's "
        "own in the first three steps and while ranks run different units, and otherwise only meetings in the store"
    ),
    targets=(
        *events.first_use(first_use, only=1),
        *following_passes(fsdp=1),
        *events.before_backward_ends(end_backward, only=1),
        *events.after_backward(after_backward, only=1),
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._all_gather_flat_param", all_gather),
    ),
)
