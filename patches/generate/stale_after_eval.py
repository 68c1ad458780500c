"""FSDP keeps the root gathered after a forward pass, for the backward pass to free. An evaluation has none.

The next pass then reuses that copy, though the shards may have moved on, and under FSDP2 `parameters()` returns the
copy, in low precision and with no gradients. This patch frees the copy once a shard has changed, and until then has
`parameters()` give the shards. Delete it when torch notices that a shard has changed under a gathered copy.
"""

from typing import Any

from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.left_gathered import AFTER_EVAL, copies_of
from fsdp_compat.toolkit.owners import is_lent
from fsdp_compat.toolkit.residence import free, is_resting

_IN_PASS = "_fsdp_compat_evaluates"


def root_pre_forward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    is_nested = getattr(vars(state).get("_state_ctx"), "iter_forward_root", None) is not None
    if is_nested or is_lent(state):
        return original(state, *args, **kwargs)
    if state._is_root:
        copies_of(state).refresh()
    result = original(state, *args, **kwargs)
    if state._is_root:
        vars(state)[_IN_PASS] = not torch.is_grad_enabled()
        copies_of(state).hand_over() if torch.is_grad_enabled() else copies_of(state).begin_pass()
    return result


def post_forward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    if state._is_root and vars(state).pop(_IN_PASS, False):
        copies_of(state).end_pass()
    return result


def fsdp1_summon(original: Original, module: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """State dicts begin here too. Both would read the copy, and free it afterwards."""
    if state._is_root and not is_lent(state):
        copies_of(state).refresh(may_vote=False)
        copies_of(state).was_freed = False  # every rank is here
    elif (handle := state._handle) and is_resting(handle) and not handle._skipped_use_sharded_views:
        root = state._exec_order_data.all_handles[0]
        if root._training_state.name != "SUMMON_FULL_PARAMS":  # or it has been seen to just now
            free(handle)
    return original(module, state, *args, **kwargs)


def fsdp2_unshard(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    root, *_ = module._get_fsdp_state()._state_ctx.all_states or [None]
    if root and not is_lent(root) and root._state_ctx.iter_forward_root is None:
        copies_of(root).refresh(may_vote=False)
        copies_of(root).hand_over()  # what the user gathers is theirs to free
    return original(module, *args, **kwargs)


_FSDP1, _FSDP2, _STATE = "torch.distributed.fsdp._runtime_utils", {"torch": Range("2.4")}, fsdp2_module("_fsdp_state")
_API = ("torch.distributed.fsdp._fully_shard._fully_shard", "torch.distributed._composable.fsdp.fully_shard")
PATCH = Patch(
    id=AFTER_EVAL,
    fixes="an evaluation leaves no gathered copy for a later step or save to read",
    symptom="Training differs when the model is evaluated before optimizer.step(), or its embedding stops learning",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="one small all-reduce in a pass that follows one without gradients, if FSDP gathers in it anyway",
    targets=(
        Wrap(_FSDP1, "_root_pre_forward", root_pre_forward),
        Wrap(_FSDP1, "_post_forward", post_forward),
        Wrap("torch.distributed.fsdp._unshard_param_utils", "_unshard_fsdp_state_params", fsdp1_summon),
        Wrap(_STATE, "FSDPState._root_pre_forward", root_pre_forward, when=_FSDP2),
        Wrap(_STATE, "FSDPState._post_forward", post_forward, when=_FSDP2),
        Wrap(_API, "FSDPModule.unshard", fsdp2_unshard, when=_FSDP2),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/149029",
)
