"""FSDP2 packs the gradients that exist on a rank into one buffer and reduces it.

Ranks that used different parameters of a unit, such as different experts, pack different lists: with equal sizes the
gradients are mixed up, and with unequal ones the job hangs. Zeros fill the gaps, and a parameter that no rank used gets
its `None` back so that the optimizer leaves it alone. Delete this patch when torch does both by default.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.problems import announce
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.param_groups import give_zeros, missing_gradients, take_back_zeros
from fsdp_compat.toolkit.uneven.idle import ledger_for, ledgers
from fsdp_compat.toolkit.uneven.lockstep import Action, turn
from fsdp_compat.toolkit.uneven.peers import fsdp2_peers

_HELD = "_fsdp_compat_held_hooks"  # the shards whose hooks wait until it is known whether any rank used them
_CHANGE = "a rank that did not use a parameter adds zeros to the other ranks' gradients for it"


def post_backward(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    peers = fsdp2_peers(group)
    if not peers or getattr(group, "reduce_scatter_unused_params", False):
        return original(group, *args, **kwargs)
    take_back_zeros(group)
    if (idle := missing_gradients(group)) is None:
        return original(group, *args, **kwargs)
    with turn(group, Action.REDUCE):
        ledger, shards = ledger_for(group.comm_ctx, peers), [param.sharded_param for param in group.fsdp_params]
        is_partial = len(peers.groups) > 1 and not group.all_reduce_grads
        is_bound = group._partial_reduce_output is not None  # earlier reductions wait to be added to this one
        unused = None if is_partial else ledger.compare_ahead(group, sizes(group), idle, is_bound)
        give_zeros(group, idle - (unused or set()))
        if unused is not None and idle - unused:
            announce(PATCH.id, _CHANGE)
        unsure = idle if unused is None else set()
        empty = {position for position in unsure if shards[position].grad is None}
        ledger.record(group, group._module_fqn or "", len(shards), unsure, empty)
        ledger.partial = is_partial
        with holding_hooks([] if is_partial else [shards[position] for position in unsure], group.comm_ctx):
            return original(group, *args, **kwargs)


def sizes(group: Any) -> list[int]:
    return [param._orig_size.numel() * param.sharded_param.requires_grad for param in group.fsdp_params]


@contextlib.contextmanager
def holding_hooks(shards: list[Any], shared: Any) -> Iterator[None]:
    """An optimizer may step from a post-accumulate hook, and must not step on zeros."""
    tables = [(shard, dict(hooks)) for shard in shards if (hooks := shard._post_accumulate_grad_hooks)]
    for shard, _ in tables:
        shard._post_accumulate_grad_hooks.clear()
        vars(shared).setdefault(_HELD, {})[id(shard)] = shard
    try:
        yield
    finally:
        for shard, hooks in tables:
            shard._post_accumulate_grad_hooks.update(hooks)


def widen_gradient(original: Original, param: Any) -> None:
    if hasattr(param, "_unsharded_param"):  # older torch forgets that a unit may never have run
        original(param)


def end_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    result = original(state, *args, **kwargs)
    held = vars(state._comm_ctx).pop(_HELD, {})
    for ledger in ledgers(state._comm_ctx).values():
        for group, unused, empty in ledger.settle():
            ledger.weigh(group, sizes(group), unused)
            for position in unused:
                held.pop(id(group.fsdp_params[position].sharded_param), None)
            for position in empty:
                group.fsdp_params[position].sharded_param.grad = None
    with torch.no_grad():
        for shard in held.values():
            for hook in shard._post_accumulate_grad_hooks.values():
                hook(shard)
    return result


PATCH = Patch(
    id="unused-parameters",
    fixes="FSDP2 ranks may use different parameters of a unit, and one that no rank used gets no update",
    symptom="A mixture of experts hangs in backward under FSDP2, or its experts get each other's gradients",
    signatures=(r"FSDP reduce-scatter expects uniform gradient dtype",),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.4")},
    collective=(
        "one small all-reduce for each unit in the first step, and later for a unit of which no rank uses a good part; "
        "one in each step in which every rank has an unused parameter"
    ),
    targets=(
        Wrap(fsdp2_module("_fsdp_param_group"), "FSDPParamGroup.post_backward", post_backward),
        Wrap(fsdp2_module("_fsdp_param"), "FSDPParam.to_accumulated_grad_if_needed", widen_gradient, optional=True),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_post_backward_final_callback", end_backward),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState.finalize_backward", end_backward, optional=True),
    ),
)
