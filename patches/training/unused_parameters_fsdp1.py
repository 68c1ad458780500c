"""FSDP1 gives a unit one flat gradient, with zeros for the parameters that were not used.

One process gives those no gradient, so its optimizer skips them. Under FSDP1 weight decay shrinks them and momentum
moves them on. With CPU offload, a unit that no rank ran even gets its last gradient again. Delete this patch when FSDP1
is no longer supported.
"""

import inspect
from typing import Any

from fsdp_compat.problems import announce
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.uneven.flat_usage import usage_of
from fsdp_compat.toolkit.uneven.idle import ledger_for, ledgers
from fsdp_compat.toolkit.uneven.peers import fsdp1_peers
from fsdp_compat.toolkit.uneven.spared import spare

WAS_DROPPED, ADAM = "_fsdp_compat_was_unused", ("Adam", "AdamW")
OPTIM = "torch.distributed.fsdp._optim_utils"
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
        for unused in ledger.settle():
            if unused.empty:
                drop_gradients(unused.unit, unused.empty)


def drop_gradients(handle: Any, positions: set[int]) -> None:
    announce(PATCH.id, "a parameter that no rank used gets no gradient, so no weight decay or momentum moves it")
    flat_param = handle.flat_param
    usage_of(handle).dropped = positions
    if handle._use_orig_params:
        for position in positions:
            flat_param._params[position].grad = None
            vars(flat_param._params[position])[WAS_DROPPED] = True
            flat_param._is_grad_none_mask[position] = True
    else:  # the optimizer sees only the flat parameter
        mine = [info for info in map(flat_param._shard_param_infos.__getitem__, positions) if info.in_shard]
        spare(flat_param, [slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) for info in mine])


def optim_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    """On stock the zeros gave such a parameter Adam's state, and torch's loaders want some. It starts at zero."""
    import torch

    call = inspect.signature(original).bind(*args, **kwargs)
    optimizer, saved = call.arguments["optim"], call.arguments["optim_state_dict"]
    if call.arguments.get("use_orig_params") and type(getattr(optimizer, "optimizer", optimizer)).__name__ in ADAM:
        state = dict(saved["state"])
        for group, keys in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
            for param, key in zip(group["params"], keys["params"], strict=True):
                if WAS_DROPPED in vars(param) and param.numel() and not state.get(key):
                    state[key] = {"step": torch.tensor(0.0)} | {name: torch.zeros_like(param) for name in moments}
        call.arguments["optim_state_dict"] = saved | {"state": state}
    return original(*call.args, **call.kwargs)


def convert_state(original: Original, keys: Any, key_of: Any, infos: Any, *args: Any, **kwargs: Any) -> Any:
    """Under other optimizers it has none, which torch allows only for a frozen parameter."""
    with_state = {key.unflat_param_names[0] for key in keys}
    for name, info in infos.items():
        if name not in with_state and WAS_DROPPED in vars(info.handle.flat_param._params[info.param_indices[name]]):
            info.param_requires_grad[info.param_indices[name]] = False
    return original(keys, key_of, infos, *args, **kwargs)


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
        Wrap(OPTIM, "_optim_state_dict", optim_state_dict),
        Wrap(OPTIM, "_convert_state_with_orig_params", convert_state, optional=True),
    ),
)
