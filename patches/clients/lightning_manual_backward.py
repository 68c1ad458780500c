"""Lightning runs `training_step` as the forward pass of FSDP1's root, so that the root's weights are gathered.

With manual optimization the backward pass and the optimizer's step then fall inside that forward pass. FSDP1 raises. If
the root has no weights it never ends the backward pass, which may go wrong silently. This patch ends the forward pass
at `manual_backward`, with the loss as its output. Later calls in the same step are calls of a part. Delete it when
Lightning does that, or FSDP1 is no longer supported.
"""

import weakref
from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.passes.inner_steps import end_forward_at, parameters_behind_views, take_in_changes
from fsdp_compat.fsdp.passes.unfinished import is_in_forward
from fsdp_compat.fsdp.states import groups_under, is_root
from fsdp_compat.fsdp.units import is_fsdp1, uncompiled

STEPS_BY_HAND = Demand()
_roots: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those that have had a manual backward pass


def backward(original: Original, strategy: Any, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
    root = uncompiled(strategy.model)
    if is_fsdp1(root) and is_root(root) and not strategy.lightning_module.automatic_optimization:
        if is_in_forward(root):
            announce(PATCH.id, "manual_backward ends the forward pass of FSDP's root, so that FSDP ends the step")
            end_forward_at(root, closure_loss)
            _roots.add(root)
            STEPS_BY_HAND.turn_on()
        for handle in groups_under(root):
            take_in_changes(handle)  # those of `toggle_optimizer` and `zero_grad`
    return original(strategy, closure_loss, *args, **kwargs)


def zero_grad(original: Original, module: Module, *args: Any, **kwargs: Any) -> None:
    import torch

    original(module, *args, **kwargs)
    if hidden := [param for root in _roots for param in parameters_behind_views(root, module)]:
        original(torch.nn.ParameterList(hidden), *args, **kwargs)


def targets_for(package: str, home: str) -> tuple[Wrap, Wrap]:
    when = {package: Range("2")}
    return (
        Wrap(f"{home}.strategies.strategy", "Strategy.backward", backward, when=when),
        Wrap("torch.nn.modules.module", "Module.zero_grad", zero_grad, when=when, demand=STEPS_BY_HAND),
    )


PATCH = Patch(
    id="lightning-manual-backward",
    fixes="a LightningModule with automatic_optimization=False trains under FSDPStrategy",
    symptom="In manual_backward: Expects `BACKWARD_PRE` or `BACKWARD_POST` state but got HandleTrainingState.FORWARD",
    needs=("call-a-part", "second-backward"),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/19626",
    targets=(*targets_for("lightning", "lightning.pytorch"), *targets_for("pytorch-lightning", "pytorch_lightning")),
)
