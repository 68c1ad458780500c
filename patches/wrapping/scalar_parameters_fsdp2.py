"""`fully_shard` refuses a parameter with no dimensions, such as CLIP's `logit_scale`: it has none to shard.

Here every rank keeps the scalar as a plain tensor, and its gradient is averaged when backward ends. Delete this patch
when FSDP2 supports scalars.
"""

from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module

NAMES = "_fsdp_compat_scalars"  # on the module, since loading may replace the parameters


def verify_managed_param(original: Original, name: str, parameter: Any) -> Any:
    return original(name, parameter) if parameter.ndim else None


def get_managed_states(original: Original, modules: Any, *args: Any, **kwargs: Any) -> Any:
    parameters, buffers = original(modules, *args, **kwargs)
    if not (scalars := {parameter for parameter in parameters if parameter.ndim == 0}):
        return parameters, buffers
    note(PATCH.id, "scalar parameters stay whole on every rank, and their gradients are averaged")
    for module in modules:
        if names := [name for name, parameter in module._parameters.items() if parameter in scalars]:
            vars(module)[NAMES] = names
    # Like a buffer, a scalar is only moved to the device.
    return [parameter for parameter in parameters if parameter.ndim], [*buffers, *scalars]


def init_shared_state(original: Original, root: Any) -> None:
    """Runs once, on the root, before the first forward."""
    original(root)
    slots = [(module, name) for module in root._modules[0].modules() for name in vars(module).get(NAMES, ())]
    if slots:
        from fsdp_compat.toolkit.replicated import ReplicatedScalars

        root._state_ctx.scalars = ReplicatedScalars(slots, root)
        root._state_ctx.scalars.broadcast()


def after_backward(original: Original, state: Any) -> None:
    original(state)
    if scalars := getattr(state._state_ctx, "scalars", None):
        scalars.average_gradients()


PATCH = Patch(
    id="scalar-parameters-fsdp2",
    fixes="FSDP2 trains a model with a scalar parameter",
    symptom=("ValueError: fully_shard doesn't support scalar parameters. Change ... to a 1D tensor"),
    signatures=(r"fully_shard doesn't support scalar parameters",),
    harm=Harm.CRASH,
    affects={"torch": Range("2.4")},
    collective="only in a model with scalar parameters: one all-reduce of two numbers a scalar after each backward",
    upstream="https://github.com/pytorch/pytorch/pull/132934",
    targets=(
        Wrap(fsdp2_module("_fsdp_init"), "_verify_managed_param", verify_managed_param, optional=True),
        Wrap(fsdp2_module("_fsdp_init"), "_get_managed_states", get_managed_states),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._init_shared_state", init_shared_state),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_post_backward_final_callback", after_backward),
    ),
)
