"""FSDP1 gathers and reduces a unit only on the ranks that run it.

A rank whose batch has no image skips the vision tower, and goes on to collectives that the others have not reached. The
job hangs, or pairs up the wrong buffers. Here such a rank joins the collectives of the units that it skips. FSDP1 also
never reduces a gradient from `no_sync` if the last batch of the step skips its unit. Delete this patch when FSDP1 is no
longer supported.
"""

from typing import Any

from fsdp_compat.problems import announce
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.owners import is_lent
from fsdp_compat.toolkit.uneven.bystanders import Fsdp1Bystander, free, reduce_leftover
from fsdp_compat.toolkit.uneven.lockstep import Action, attach, lockstep_of, wait_for_turn
from fsdp_compat.toolkit.uneven.skipping import survey

RUNTIME = "torch.distributed.fsdp._runtime_utils"
FLAT_PARAM = ("torch.distributed.fsdp._flat_param", "torch.distributed.fsdp.flat_param")


def share_state(original: Original, root: Any, module: Any) -> None:
    original(root, module)
    states = [state for state in root._all_fsdp_states if state._handle]
    attach(root._exec_order_data, root, survey(module, states), Fsdp1Bystander(PATCH.id, states))


def root_pre_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(state, module, args, kwargs)
    if state._is_root and not is_lent(state) and (lockstep := lockstep_of(state._exec_order_data)):
        lockstep.begin_forward(module.training, args, kwargs)
    return result


def register_pre_backward_hooks(original: Original, state: Any, module: Any, outputs: Any, handle: Any) -> Any:
    if state._is_root and not is_lent(state) and (lockstep := lockstep_of(state._exec_order_data)):
        outputs = lockstep.end_forward(outputs)
    return original(state, module, outputs, handle)


def begin_backward(original: Original, state: Any, module: Any) -> None:
    if lockstep := lockstep_of(state._exec_order_data):
        lockstep.begin_backward(state._sync_gradients, state._sync_gradients)
    original(state, module)


def end_backward(original: Original, root: Any, module: Any) -> None:
    for state in root._all_fsdp_states if root._sync_gradients else ():
        if state._handle and has_leftover(state._handle):
            announce(PATCH.id, "gradients from no_sync are reduced although the last batch skipped their unit")
            reduce_leftover(state)
    if lockstep := lockstep_of(root._exec_order_data):
        lockstep.end_backward(reduced=root._sync_gradients)
        assert isinstance(lockstep.bystander, Fsdp1Bystander)
        lockstep.bystander.hand_over()
    for handle in root._all_handles:
        # Without shards, torch takes a unit whose backward was begun and not finished for one that it has reset.
        if not handle.uses_sharded_strategy and (handle._prefetched or handle._training_state.name == "BACKWARD_PRE"):
            handle.reshard(False)
    original(root, module)
    # SHARD_GRAD_OP leaves a unit gathered if its backward did not run here. After the step that copy would be stale.
    for handle in root._all_handles if root._sync_gradients else ():
        if handle.flat_param.requires_grad or (lockstep and lockstep.ever_contested):
            free(handle)


def has_leftover(handle: Any) -> bool:
    # Only a pass that reduces resets `_post_backward_called`.
    if handle._training_state.name == "BACKWARD_POST" or not handle.flat_param._post_backward_called:
        return False
    return handle.flat_param.grad is not None


def all_gather(original: Original, handle: Any, *args: Any) -> Any:
    wait_for_turn(handle, Action.GATHER)
    return original(handle, *args)


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    wait_for_turn(handle, Action.REDUCE)
    original(state, handle)


PATCH = Patch(
    id="skipped-units-fsdp1",
    fixes="an FSDP1 rank may skip units that others run, such as the vision tower or an expert",
    symptom="A vision-language job hangs under FSDP1 when one rank's batch has no image",
    signatures=(r"Forward order differs across ranks",),
    needs=("unused-parameters-fsdp1",),
    harm=Harm.HANG,
    affects={"torch": Range()},
    collective=(
        "none for a transformers model with one chain of blocks; one small all-reduce a step for a model with towers; "
        "one before each of FSDP's own in other models' first three steps, while ranks run different units, and always "
        "where the data picks the units"
    ),
    targets=(
        Wrap(RUNTIME, "_share_state_and_init_handle_attrs", share_state),
        Wrap(RUNTIME, "_root_pre_forward", root_pre_forward),
        Wrap(RUNTIME, "_register_pre_backward_hooks", register_pre_backward_hooks),
        Wrap(RUNTIME, "_register_post_backward_final_callback", begin_backward),
        Wrap(RUNTIME, "_post_backward_final_callback", end_backward),
        Wrap(RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(FLAT_PARAM, "FlatParamHandle._all_gather_flat_param", all_gather),
    ),
)
