"""After a forward pass with gradients, FSDP keeps the root gathered until the backward pass frees it.

If that backward pass never comes, as after an evaluation outside `no_grad` or a skipped batch, the optimizer updates
the shards and the next pass still reads the old copy. This patch frees the copy before such a step. Delete it when
torch notices that a shard has changed under a gathered copy.
"""

import weakref
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.owners import is_lent, param_groups

_awaiting_backward: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the states of FSDP roots
_hooks: list[Any] = []  # the step hook, only while a root waits: a healthy job's step runs as it did


def root_pre_forward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    result = original(state, *args, **kwargs)
    if state._is_root and torch.is_grad_enabled() and not is_lent(state):
        _awaiting_backward.add(state)
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_free_copies))
    return result


def after_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    _awaiting_backward.discard(state)
    if _hooks and not _awaiting_backward:
        _hooks.pop().remove()
    return original(state, *args, **kwargs)


def _free_copies(optimizer: Any, *_: Any) -> None:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for root in [root for root in _awaiting_backward if not is_lent(root)]:
        free = _free_fsdp2 if "_state_ctx" in vars(root) else _free_fsdp1
        free(root, stepped)


def _free_fsdp1(root: Any, stepped: set[int]) -> None:
    for handle in root._all_handles:
        flat = handle.flat_param
        gathered = handle.uses_sharded_strategy and handle._training_state.name == "IDLE" and not handle.needs_unshard()
        if gathered and not stepped.isdisjoint(map(id, flat._params or [flat])):
            note(PATCH.id, "weights that waited for a backward pass are freed before the step")
            handle.reshard(True)
            handle._prefetched = False


def _free_fsdp2(root: Any, stepped: set[int]) -> None:
    for group in [group for state in root._state_ctx.all_states for group in param_groups(state)]:
        gathered = group._training_state.name == "IDLE" and not group.is_sharded
        if gathered and any(id(parameter.sharded_param) in stepped for parameter in group.fsdp_params):
            note(PATCH.id, "weights that waited for a backward pass are freed before the step")
            group._to_sharded()


_FSDP1, _STATE = "torch.distributed.fsdp._runtime_utils", fsdp2_module("_fsdp_state")
_FSDP2 = {"torch": Range("2.4")}
PATCH = Patch(
    id="stale-after-step",
    fixes="a forward pass with no backward pass leaves no old weights for the pass after the next step",
    symptom="Training differs when a batch is skipped, or the model is run outside no_grad, before optimizer.step()",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap(_FSDP1, "_root_pre_forward", root_pre_forward),
        Wrap(_FSDP1, "_post_backward_final_callback", after_backward),
        Wrap(_STATE, "FSDPState._root_pre_forward", root_pre_forward, when=_FSDP2),
        Wrap(_STATE, "FSDPState._root_post_backward_final_callback", after_backward, when=_FSDP2),
    ),
)
