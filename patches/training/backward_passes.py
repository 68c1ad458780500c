"""Backward passes that do not follow one forward pass through the outputs that FSDP knows."""

import itertools
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training import stray_gradients
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import record_modules, states_around
from fsdp_compat.fsdp.passes import late_hooks
from fsdp_compat.fsdp.passes.unfinished import forget_later_passes, hook_later_pass
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import runs_on_copy
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.tensors import is_compiling, is_in_backward
from fsdp_compat.fsdp.units import is_fsdp2, modules_in, units

CHANGE = "gradients are reduced although an earlier forward pass had no backward pass"


def register_hook(original: Original, state: Any, handle: Any) -> None:
    is_later = handle and forget_later_passes(handle)
    original(state, handle)
    if is_later:
        hook_later_pass(state, handle, lambda: announce(DISCARDED_FORWARD.id, CHANGE))


DISCARDED_FORWARD = Patch(
    id="discarded-forward",
    fixes="with FSDP1's mixed precision, a forward pass that gets no backward pass does not spoil the next step",
    symptom="After a skipped batch or an evaluation outside no_grad, the next step has no gradients or wrong ones",
    cause="""
        FSDP1 hangs the hook that reduces a unit's gradient on the autograd node of the unit's first forward pass.
        With mixed precision each pass gets a node of its own. If the first is discarded, as when a batch with a bad
        loss is skipped or a metric is computed outside `no_grad`, the next backward pass reduces nothing. Here the
        hook runs on the earliest node that the backward pass reaches. Delete this patch when FSDP1 is no longer
        supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/94857",
    targets=(Wrap(FSDP1_RUNTIME, "_register_post_backward_hook", register_hook),),
)


SECOND_BACKWARD = Patch(
    id=late_hooks.SECOND_BACKWARD,
    fixes="under FSDP1, several backward passes may follow one another, as with retain_graph=True",
    symptom="In the second backward: 'NoneType' object has no attribute 'data', or a storage of size 0",
    needs=("discarded-forward",),
    cause="""
        FSDP1 drops what it needs for a backward pass at the end of the first one that follows a forward pass. A
        second one, with `retain_graph=True` or for another forward pass's loss, then finds the weights freed, or
        under NO_SHARD reduces nothing. This patch puts it back. Delete it when FSDP1 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/106637",
    targets=(
        Wrap(FSDP1_RUNTIME, "_pre_backward_hook", late_hooks.keep_pass),
        Wrap(FSDP1_RUNTIME, "_register_post_backward_hook", late_hooks.forget_pass),
    ),
)


def fsdp1_output(original: Original, state: Any, module: Module, outputs: Any, handle: Any) -> Any:
    original(state, module, outputs, handle)  # it hooks the tensors themselves, and returns them in new containers
    late_hooks.hook_missed_outputs(state, outputs, UNHOOKED_OUTPUTS.id)
    return outputs


def fsdp2_output(original: Original, state: Any, output: Any) -> Any:
    output = original(state, output)
    late_hooks.hook_missed_outputs(state, output, UNHOOKED_OUTPUTS.id)
    return output


class HookedFeatures(Handler):
    """The user may add a forward hook at any time, also on a new module, so each pass looks for them anew."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.hooked: list[Any] = []
        self.list_parts()

    def list_parts(self) -> None:
        modules = modules_in(self.model.module)
        self.parts = [part for part in modules[1:] if not is_fsdp2(part)]
        self.tables = [module._modules.values() for module in modules if isinstance(module._modules, dict)]
        self.children = list(itertools.chain.from_iterable(self.tables))

    def forward_begun(self, *_: Any) -> None:
        import torch

        if self.hooked:  # the last pass has raised
            self.after_forward()
        if torch.is_grad_enabled() and not runs_on_copy(self.root):
            if self.children != list(itertools.chain.from_iterable(self.tables)):
                self.list_parts()
                for unit in units(self.model.module):
                    record_modules(unit)
            self.hooked = late_hooks.precede_forward_hooks(self.parts, hook_feature)

    def after_forward(self) -> None:
        if self.hooked:
            late_hooks.remove_hooks(self.hooked)
            self.hooked = []

    close = after_forward


def hook_feature(module: Module, inputs: Any, output: Any) -> None:
    if not is_compiling() and not is_in_backward():
        for tensor in late_hooks.tensors_in(output):
            states = [state for state in states_around(module) if not runs_on_copy(state)]
            if not any(tensor is given for given in inputs):
                late_hooks.begin_backward_at(tensor, states, UNHOOKED_OUTPUTS.id)


UNHOOKED_OUTPUTS = Patch(
    id="unhooked-outputs",
    fixes="a loss may come from any container, from an output changed in place, or from a hooked feature",
    symptom="In backward: setStorage: sizes ... are out of bounds for storage of size 0",
    cause="""
        FSDP gathers a unit for its backward pass from a hook on the outputs that it finds. It misses those in a
        container that it does not know, a view that is then changed in place, and a feature that a forward hook takes
        from inside. FSDP1 also turns a dict subclass into a dict. Here the gradient begins the pass wherever it
        enters. Delete this patch when FSDP gathers a weight as autograd asks for it.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/181832",
    targets=(
        Wrap(FSDP1_RUNTIME, "_register_pre_backward_hooks", fsdp1_output),
        Wrap(FSDP2_STATE, "FSDPState._register_pre_backward_hook", fsdp2_output, when=HAS_FSDP2),
        *events.each_model(HookedFeatures),
    ),
)


STRAY_GRADIENTS = Patch(
    id=stray_gradients.ID,
    fixes="a step is refused if its gradients lie on FSDP2's gathered weights, where no optimizer sees them",
    symptom="A loss from a feature that a module keeps in an attribute trains nothing under FSDP2",
    needs=("stale-after-step",),
    cause="""
        FSDP2 learns of a backward pass from hooks on its units' outputs. A gradient that passes none of them lands on
        the weights that the forward pass has left gathered, and is never reduced. By the time of the step it has
        missed clipping and scaling, so the step is refused. Delete this patch when FSDP2 hooks its weights.
    """,
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects=HAS_FSDP2,
    targets=events.each_model(stray_gradients.StrayGradients),
)
