"""FSDP2 gathers and reduces a unit only on the ranks that run it.

A rank whose batch has no image skips the vision tower, and goes on to collectives that the others have not reached. The
job hangs, or pairs up the wrong buffers. Here such a rank joins the collectives of the units that it skips. Delete this
patch when FSDP2 copes with units that only some ranks run.
"""

from typing import Any

from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.owners import is_lent
from fsdp_compat.toolkit.param_groups import complete_gradients, missing_gradients, modules_of
from fsdp_compat.toolkit.residence import units_under
from fsdp_compat.toolkit.uneven.bystanders import Fsdp2Bystander
from fsdp_compat.toolkit.uneven.lockstep import Action, attach, lockstep_of, negotiating, wait_for_turn
from fsdp_compat.toolkit.uneven.skipping import survey

STATE, GROUP = fsdp2_module("_fsdp_state"), fsdp2_module("_fsdp_param_group")


def init_shared_state(original: Original, root: Any) -> None:
    original(root)
    layout = survey(modules_of(root)[0], [modules_of(group)[0] for group in units_under(root)])
    attach(root._state_ctx, root, layout, Fsdp2Bystander(PATCH.id))


def root_pre_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(state, module, args, kwargs)
    if state._is_root and not is_lent(state) and (lockstep := lockstep_of(state._state_ctx)):
        lockstep.begin_forward(module.training, args, kwargs)
    return result


def register_pre_backward_hook(original: Original, state: Any, output: Any) -> Any:
    if state._is_root and not is_lent(state) and (lockstep := lockstep_of(state._state_ctx)):
        output = lockstep.end_forward(output)
    return original(state, output)


def begin_backward(original: Original, state: Any) -> None:
    if lockstep := lockstep_of(state._state_ctx):
        reducing = [group for group in lockstep.units if group.reduce_grads]
        lockstep.begin_backward(bool(reducing), any(group.all_reduce_grads for group in reducing))
    original(state)


def end_backward(original: Original, state: Any) -> None:
    if lockstep := lockstep_of(state._state_ctx):
        # torch reduces the remaining units in this callback, and a rank is done only after those.
        for group in lockstep.units if lockstep.negotiating else ():
            if group._training_state.name != "POST_BACKWARD" and missing_gradients(group) is not None:
                group.post_backward()
        lockstep.end_backward(reduced=all(group.reduce_grads and group.all_reduce_grads for group in lockstep.units))
    original(state)


def unshard(original: Original, group: Any, *args: Any, **kwargs: Any) -> None:
    if negotiating(group) and will_gather(group):
        wait_for_turn(group, Action.GATHER)
    original(group, *args, **kwargs)


def will_gather(group: Any) -> bool:
    if group._all_gather_result is not None or group.is_unsharded:
        return False
    return getattr(group, "unshard_in_backward", True) or group._training_state.name != "PRE_BACKWARD"


def post_backward(original: Original, group: Any, *args: Any) -> None:
    if negotiating(group) and complete_gradients(group):
        wait_for_turn(group, Action.REDUCE)
    original(group, *args)


PATCH = Patch(
    id="skipped-units",
    fixes="an FSDP2 rank may skip units that others run, such as the vision tower or an expert",
    symptom="A vision-language job hangs under FSDP2 when one rank's batch has no image",
    needs=("unused-parameters",),
    harm=Harm.HANG,
    affects={"torch": Range("2.4")},
    collective=(
        "none for a transformers model with one chain of blocks; one small all-reduce a step for a model with towers; "
        "one before each of FSDP's own in other models' first three steps, while ranks run different units, and always "
        "where the data picks the units"
    ),
    targets=(
        Wrap(STATE, "FSDPState._init_shared_state", init_shared_state),
        Wrap(STATE, "FSDPState._root_pre_forward", root_pre_forward),
        Wrap(STATE, "FSDPState._register_pre_backward_hook", register_pre_backward_hook),
        Wrap(STATE, "FSDPState._register_root_post_backward_final_callback", begin_backward),
        Wrap(STATE, "FSDPState._root_post_backward_final_callback", end_backward),
        Wrap(GROUP, "FSDPParamGroup.unshard", unshard),
        Wrap(GROUP, "FSDPParamGroup.post_backward", post_backward),
    ),
)
