"""After a forward pass with gradients, FSDP keeps the root gathered until the backward pass frees it.

If that backward pass never comes, as after an evaluation outside `no_grad` or a skipped batch, the optimizer updates
the shards and the next pass still reads the old copy. This patch frees the copy before such a step. Delete it when
torch notices that a shard has changed under a gathered copy.
"""

from typing import Any

from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.left_gathered import AFTER_STEP, free_before_step, stop_waiting
from fsdp_compat.toolkit.owners import is_lent


def root_pre_forward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    result = original(state, *args, **kwargs)
    if state._is_root and torch.is_grad_enabled() and not is_lent(state):
        free_before_step(state, AFTER_STEP)
    return result


def after_backward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    stop_waiting(state, AFTER_STEP)
    return original(state, *args, **kwargs)


_FSDP1, _STATE = "torch.distributed.fsdp._runtime_utils", fsdp2_module("_fsdp_state")
_FSDP2 = {"torch": Range("2.4")}
PATCH = Patch(
    id=AFTER_STEP,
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
