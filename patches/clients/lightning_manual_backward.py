"""Lightning runs `training_step` as the forward pass of FSDP1's root, so that the root's weights are gathered.

With manual optimization the backward pass and the optimizer's step then fall inside that forward pass. FSDP1 raises. If
the root has no weights it never ends the backward pass, which may go wrong silently. This patch ends the forward pass
at `manual_backward`, with the loss as its output. Later calls in the same step are calls of a part. Delete it when
Lightning does that, or FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.passes.unfinished import end_forward, is_in_forward, unhook_newly_frozen
from fsdp_compat.fsdp.states import is_root
from fsdp_compat.fsdp.units import is_fsdp1, uncompiled


def backward(original: Original, strategy: Any, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
    root = uncompiled(strategy.model)
    if is_fsdp1(root) and is_root(root) and not strategy.lightning_module.automatic_optimization:
        if is_in_forward(root):
            announce(PATCH.id, "manual_backward ends the forward pass of FSDP's root, so that FSDP ends the step")
            end_forward(root, root, None, closure_loss)
        unhook_newly_frozen(root)  # by `toggle_optimizer`
    return original(strategy, closure_loss, *args, **kwargs)


PATCH = Patch(
    id="lightning-manual-backward",
    fixes="a LightningModule with automatic_optimization=False trains under FSDPStrategy",
    symptom="In manual_backward: Expects `BACKWARD_PRE` or `BACKWARD_POST` state but got HandleTrainingState.FORWARD",
    needs=("call-a-part", "second-backward"),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/19626",
    targets=tuple(
        Wrap(f"{home}.strategies.strategy", "Strategy.backward", backward, when={package: Range("2")})
        for package, home in {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}.items()
    ),
)
