"""FSDP1 gives a unit one flat gradient, with zeros for the parameters that were not used.

One process gives those no gradient, so its optimizer skips them. Under FSDP1 weight decay shrinks them and momentum
moves them on. With CPU offload, a unit that no rank ran even gets its last gradient again. Delete this patch when FSDP1
is no longer supported.
"""

from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.uneven.flat_usage import usage_of
from fsdp_compat.toolkit.uneven.idle import ledger_for, ledgers
from fsdp_compat.toolkit.uneven.peers import fsdp1_peers
from fsdp_compat.toolkit.uneven.spared import spare

RUNTIME = "torch.distributed.fsdp._runtime_utils"
FLAT_PARAM = ("torch.distributed.fsdp._flat_param", "torch.distributed.fsdp.flat_param")


def use_unsharded_views(original: Original, handle: Any, as_params: bool) -> None:
    original(handle, as_params)
    if not as_params and handle._training_state.name == "FORWARD" and handle.flat_param.requires_grad:
        usage_of(handle).watch_views()


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    own = state._handle  # a rank that skipped the unit reduces zeros, through a stand-in for its handle
    usage = usage_of(own)
    if usage.dropped:
        spare(own.flat_param, [])
    idle, empty = usage.take(bystander=handle is not own)
    ledger = ledger_for(state._exec_order_data, fsdp1_peers(state))
    ledger.record(own, own._handle_index, len(usage.pieces), idle, empty)
    original(state, handle)


def end_backward(original: Original, state: Any, module: Any) -> None:
    offloaded = [handle for handle in state._all_handles if handle._offload_params and state._sync_gradients]
    original(state, module)
    known = ledgers(state._exec_order_data).values()
    for handle in offloaded:
        if not any(id(handle) in ledger.entries for ledger in known):
            for param in (handle.flat_param, *(handle.flat_param._params or ())):
                param.grad = None
    for ledger in known:
        ledger.settle(drop_gradients)


def drop_gradients(handle: Any, positions: set[int]) -> None:
    note(PATCH.id, "parameters that no rank used get no update")
    flat_param = handle.flat_param
    usage_of(handle).dropped = positions
    if handle._use_orig_params:
        for position in positions:
            flat_param._params[position].grad = None
            flat_param._is_grad_none_mask[position] = True
    else:  # the optimizer sees only the flat parameter
        mine = [info for info in map(flat_param._shard_param_infos.__getitem__, positions) if info.in_shard]
        spare(flat_param, [slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) for info in mine])


PATCH = Patch(
    id="unused-parameters-fsdp1",
    fixes="under FSDP1, a parameter that no rank used gets no update",
    symptom="Idle experts or an unused head drift under FSDP1 with AdamW, and stay put on one process",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="one small all-reduce in the first step, and in each step in which every rank has an unused parameter",
    targets=(
        Wrap(FLAT_PARAM, "FlatParamHandle._use_unsharded_views", use_unsharded_views),
        Wrap(RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(RUNTIME, "_post_backward_final_callback", end_backward),
    ),
)
