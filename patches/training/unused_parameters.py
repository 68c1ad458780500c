"""FSDP2 packs the gradients that exist on a rank into one buffer and reduces it.

Ranks that used different parameters of a unit, such as different experts, pack different lists: with equal sizes the
gradients are mixed up, and with unequal ones the job hangs. Zeros fill the gaps, and a parameter that no rank used gets
its `None` back so that the optimizer leaves it alone. Delete this patch when torch does both by default.
"""

from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.param_groups import complete_gradients, take_filled
from fsdp_compat.toolkit.uneven.idle import ledger_for, ledgers
from fsdp_compat.toolkit.uneven.peers import fsdp2_peers


def post_backward(original: Original, group: Any, *args: Any) -> Any:
    peers = fsdp2_peers(group)
    wants_zeros = getattr(group, "reduce_scatter_unused_params", False)
    if peers and not wants_zeros and complete_gradients(group):
        idle = take_filled(group)
        if idle:
            note(PATCH.id, "parameters that a rank did not use join the reduction as zeros")
        empty = {position for position in idle if group.fsdp_params[position].sharded_param.grad is None}
        ledger = ledger_for(group.comm_ctx, peers)
        ledger.record(group, group._module_fqn or "", len(group.fsdp_params), idle, empty)
        ledger.partial = len(peers.groups) > 1 and not group.all_reduce_grads
    return original(group, *args)


def widen_gradient(original: Original, param: Any) -> None:
    if hasattr(param, "_unsharded_param"):  # older torch forgets that a unit may never have run
        original(param)


def end_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    for ledger in ledgers(state._comm_ctx).values():
        ledger.settle(drop_gradients)
    return result


def drop_gradients(group: Any, positions: set[int]) -> None:
    for position in positions:
        group.fsdp_params[position].sharded_param.grad = None


PATCH = Patch(
    id="unused-parameters",
    fixes="FSDP2 ranks may use different parameters of a unit, and one that no rank used gets no update",
    symptom="A mixture of experts hangs in backward under FSDP2, or its experts get each other's gradients",
    signatures=(r"FSDP reduce-scatter expects uniform gradient dtype",),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4")},
    collective="one small all-reduce in the first step, and in each step in which every rank has an unused parameter",
    targets=(
        Wrap(fsdp2_module("_fsdp_param_group"), "FSDPParamGroup.post_backward", post_backward),
        Wrap(fsdp2_module("_fsdp_param"), "FSDPParam.to_accumulated_grad_if_needed", widen_gradient, optional=True),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_post_backward_final_callback", end_backward),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState.finalize_backward", end_backward, optional=True),
    ),
)
