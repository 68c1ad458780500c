"""FSDP1 hangs the hook that reduces a unit's gradient on the autograd node of the unit's first forward pass.

With mixed precision each pass gets a node of its own. If the first is discarded, as when a batch with a bad loss is
skipped or a metric is computed outside `no_grad`, the next backward pass reduces nothing. Here the hook runs on the
earliest node that the backward pass reaches. Delete this patch when FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.passes import backward_hook_of, forget_later_passes, hook_later_pass
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME

CHANGE = "gradients are reduced although an earlier forward pass had no backward pass"


def register_hook(original: Original, state: Any, handle: Any) -> None:
    is_hooked = handle and backward_hook_of(handle)
    original(state, handle)
    if is_hooked:
        hook_later_pass(state, handle, lambda: announce(PATCH.id, CHANGE))
    elif handle:
        forget_later_passes(handle)


PATCH = Patch(
    id="discarded-forward",
    fixes="with FSDP1's mixed precision, a forward pass that gets no backward pass does not spoil the next step",
    symptom="After a skipped batch or an evaluation outside no_grad, the next step has no gradients or wrong ones",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/94857",
    targets=(Wrap(FSDP1_RUNTIME, "_register_post_backward_hook", register_hook),),
)
