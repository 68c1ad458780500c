"""Parameters that some or all ranks do not use in a pass."""

import inspect
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers.pairing import unwrapped
from fsdp_compat.features.training.uneven_ranks.lockstep import Action, turn
from fsdp_compat.features.training.uneven_ranks.unused_parameters import ledger_for, ledgers
from fsdp_compat.features.training.uneven_ranks.unused_spans import leave_unchanged
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.offload import is_offloaded
from fsdp_compat.fsdp.param_groups import flat_shards, keeps_original_parameters, shards_of
from fsdp_compat.fsdp.passes.flat_usage import drop_gradient, number_of, spans_in_shard, usage_of
from fsdp_compat.fsdp.passes.fsdp2_gradients import (
    give_zeros,
    has_partial_sum,
    has_run,
    missing_gradients,
    name_of,
    shared_by_groups,
    take_back_zeros,
    trained_sizes,
)
from fsdp_compat.fsdp.passes.gradient_hooks import holding_hooks, run_hooks, take_held_hooks
from fsdp_compat.fsdp.process_groups import fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.states import UnitState, groups_under, param_groups, reduces_gradients, shared_by_model, stage_of
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_OPTIM, FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_PARAM, FSDP2_STATE
from fsdp_compat.fsdp.tensors import backward_pass_id
from fsdp_compat.fsdp.units import is_fsdp1, units

_ADDS_ZEROS = "a rank that did not use a parameter adds zeros to the other ranks' gradients for it"


def post_backward(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    peers = fsdp2_peers(group)
    if not peers or getattr(group, "reduce_scatter_unused_params", False):
        return original(group, *args, **kwargs)
    take_back_zeros(group)
    if (idle := missing_gradients(group)) is None:
        return original(group, *args, **kwargs)
    with turn(group, Action.REDUCE):
        ledger, shards = ledger_for(vars(group.comm_ctx), peers), [param.sharded_param for param in group.fsdp_params]
        is_partial = len(peers.groups) > 1 and not group.all_reduce_grads
        unused = None if is_partial else ledger.compare_ahead(group, trained_sizes(group), idle, has_partial_sum(group))
        give_zeros(group, idle - (unused or set()))
        unsure = idle if unused is None else set()
        empty = {position for position in unsure if shards[position].grad is None}
        ledger.record(group, name_of(group), len(shards), unsure, empty)
        ledger.partial = is_partial
        with holding_hooks([] if is_partial else [shards[position] for position in unsure], group.comm_ctx):
            return original(group, *args, **kwargs)


def widen_gradient(original: Original, param: Any) -> None:
    if has_run(param):  # older torch forgets that a unit may never have run
        original(param)


def fsdp2_end_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    held = take_held_hooks(shared_by_groups(state))
    for ledger in ledgers(vars(shared_by_groups(state))).values():
        for group, unused, empty in ledger.settle():
            ledger.weigh(group, trained_sizes(group), unused)
            for position in unused:
                held.pop(id(group.fsdp_params[position].sharded_param), None)
            for position in empty:
                group.fsdp_params[position].sharded_param.grad = None
        if ledger.have_differed:
            announce(FSDP2_UNUSED.id, _ADDS_ZEROS)
    run_hooks(held.values())
    return result


FSDP2_UNUSED = Patch(
    id="unused-parameters",
    fixes="FSDP2 ranks may use different parameters of a unit, and one that no rank used gets no update",
    symptom="A mixture of experts hangs in backward under FSDP2, or its experts get each other's gradients",
    signatures=(r"FSDP reduce-scatter expects uniform gradient dtype",),
    after=("skipped-units",),
    cause="""
        FSDP2 packs the gradients that exist on a rank into one buffer and reduces it. Ranks that used different
        parameters of a unit, such as different experts, pack different lists: with equal sizes the gradients are
        mixed up, and with unequal ones the job hangs. Zeros fill the gaps, and a parameter that no rank used gets its
        `None` back so that the optimizer leaves it alone. Delete this patch when torch does both by default.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4")},
    collective=(
        "one small all-reduce for each unit in the first step, and later where the ranks leave different parameters "
        "unused; a meeting in the store where all leave the same ones. Without a TCP store, one of a number in "
        "each reducing backward"
    ),
    upstream="https://github.com/pytorch/pytorch/issues/158719",
    targets=(
        Wrap(FSDP2_GROUP, "FSDPParamGroup.post_backward", post_backward),
        Wrap(FSDP2_PARAM, "FSDPParam.to_accumulated_grad_if_needed", widen_gradient, optional=True),
        Wrap(FSDP2_STATE, "FSDPState._root_post_backward_final_callback", fsdp2_end_backward),
        Wrap(FSDP2_STATE, "FSDPState.finalize_backward", fsdp2_end_backward, optional=True),
    ),
)


_OUTER_PASS = "_fsdp_compat_outer_pass"
_DROPS_GRADIENT = "a parameter that no rank used gets no gradient, so no weight decay or momentum moves it"


def use_unsharded_views(original: Original, handle: Any, as_params: bool) -> None:
    original(handle, as_params)
    if not as_params and stage_of(handle) == "FORWARD" and handle.flat_param.requires_grad:
        usage_of(handle).watch_views()


def backward_begun(root: UnitState) -> None:
    shared_by_model(root).setdefault(_OUTER_PASS, backward_pass_id())


def reduce_grad(original: Original, state: Any, handle: Any) -> None:
    (own,) = param_groups(state)  # a rank that skipped the unit reduces zeros, through a stand-in for its handle
    usage = usage_of(own)
    if usage.dropped:
        leave_unchanged(usage, [])
    idle, empty = usage.take(shadow=handle is not own)
    if handle is own and backward_pass_id() != shared_by_model(state).get(_OUTER_PASS):
        idle, empty = set(), set()  # reentrant checkpointing, whose later passes may reach the other weights
    ledger = ledger_for(shared_by_model(state), fsdp1_peers(state))
    ledger.record(own, number_of(own), len(usage.pieces), idle, empty)
    original(state, handle)


def fsdp1_end_backward(original: Original, state: Any, module: Any) -> None:
    offloaded = filter(is_offloaded, groups_under(state)) if reduces_gradients(state)[0] else []
    empty = [handle for handle in offloaded if not usage_of(handle).has_gradient()]  # torch will hand out an old one
    original(state, module)
    known = ledgers(shared_by_model(state)).values()
    shared_by_model(state).pop(_OUTER_PASS, None)
    for handle in empty:
        if not any(id(handle) in ledger.entries for ledger in known):
            for param in flat_shards(handle):
                if param.grad is not None:
                    announce(FSDP1_UNUSED.id, _DROPS_GRADIENT)
                    param.grad = None
    for ledger in known:
        for unused in ledger.settle():
            if unused.empty:
                drop_gradients(unused.unit, unused.empty)


def drop_gradients(handle: Any, positions: set[int]) -> None:
    announce(FSDP1_UNUSED.id, _DROPS_GRADIENT)
    usage_of(handle).dropped = positions
    if keeps_original_parameters(handle):
        for position in positions:
            drop_gradient(handle, position)
    else:  # the optimizer sees only the flat parameter
        leave_unchanged(usage_of(handle), spans_in_shard(handle, positions))


def optim_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    """On stock the zeros gave such a parameter Adam's state, and torch's loaders want some. It starts at zero."""
    from fsdp_compat.features.optimizers.first_state import state_before_first_step

    call = inspect.signature(original).bind(*args, **kwargs)
    optimizer, saved = call.arguments["optim"], call.arguments["optim_state_dict"]
    if call.arguments.get("use_orig_params"):
        handles = [handle for unit in filter(is_fsdp1, units(call.arguments["model"])) for handle in param_groups(unit)]
        dropped = {id(shards_of(handle)[position]) for handle in handles for position in usage_of(handle).ever_dropped}
        state = dict(saved["state"])
        for group, keys in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], keys["params"], strict=True):
                is_unused = id(param) in dropped and param.numel() and not state.get(key)
                if is_unused and (zeros := state_before_first_step(unwrapped(optimizer), group, param)):
                    state[key] = zeros
        call.arguments["optim_state_dict"] = saved | {"state": state}
    return original(*call.args, **call.kwargs)


def convert_state(original: Original, keys: Any, key_of: Any, infos: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under other optimizers it has none, which torch allows only for a frozen parameter."""
    with_state = {key.unflat_param_names[0] for key in keys}
    for name, info in infos.items():
        if name not in with_state and info.param_indices[name] in usage_of(info.handle).ever_dropped:
            info.param_requires_grad[info.param_indices[name]] = False
    return original(keys, key_of, infos, *args, **kwargs)


FSDP1_UNUSED = Patch(
    id="unused-parameters-fsdp1",
    fixes="under FSDP1, a parameter that no rank used gets no update",
    symptom="Idle experts or an unused head drift under FSDP1 with AdamW, and stay put on one process",
    after=("skipped-units-fsdp1",),
    cause="""
        FSDP1 gives a unit one flat gradient, with zeros for the parameters that were not used. One process gives
        those no gradient, so its optimizer skips them. Under FSDP1 weight decay shrinks them and momentum moves them
        on. With CPU offload, a unit that no rank ran even gets its last gradient again. Delete this patch when FSDP1
        is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective=(
        "one small all-reduce in the first step, and in each in which every rank has an unused parameter; a meeting in "
        "the store while those are the same ones. Without a TCP store, one of a number in each reducing backward"
    ),
    targets=(
        Wrap(FSDP1_HANDLE, "FlatParamHandle._use_unsharded_views", use_unsharded_views),
        *events.backward_begun(backward_begun, only=1),
        Wrap(FSDP1_RUNTIME, "_reduce_grad", reduce_grad),
        Wrap(FSDP1_RUNTIME, "_reduce_grad_no_shard", reduce_grad),
        Wrap(FSDP1_RUNTIME, "_post_backward_final_callback", fsdp1_end_backward),
        Wrap(FSDP1_OPTIM, "_optim_state_dict", optim_state_dict, arguments=("model", "optim", "optim_state_dict")),
        Wrap(FSDP1_OPTIM, "_convert_state_with_orig_params", convert_state, optional=True),
    ),
)
