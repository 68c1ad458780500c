"""Parameters with no dimensions, such as CLIP's `logit_scale`."""

import weakref
from types import SimpleNamespace
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Optimizer, Tensor
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.averaging import Averaging, average_with
from fsdp_compat.features.wrapping.scalars import kept_whole
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import has_shards, whole_shape
from fsdp_compat.fsdp.passes.fsdp2_gradients import has_own_divisor
from fsdp_compat.fsdp.process_groups import data_parallel_groups
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, device_of
from fsdp_compat.fsdp.targets import FSDP1_INIT, FSDP1_OPTIM, FSDP2_INIT
from fsdp_compat.fsdp.tensors import is_dtensor

# The states of torch's optimizers that are one number whatever the parameter's shape.
COUNTERS = {"step", "mu", "mu_product", "eta"}


def verify_managed_params(original: Original, module: Module, params: Any) -> Any:
    shaped = [parameter for parameter in params if parameter.ndim]
    if len(shaped) < len(params):
        note(FSDP1_SCALARS.id, "scalar parameters are flattened with the rest of their unit")
    return original(module, shaped)


def is_truly_contiguous(original: Original, tensor: Tensor, /) -> bool:
    return tensor.ndim == 0 or original(tensor)


def chunk(original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A sharded tensor needs a dimension to shard. `load_state_dict` takes shape (1,) for a scalar."""
    if not tensor.ndim:
        note(FSDP1_SCALARS.id, "a scalar parameter is saved with one dimension")
    return original(tensor if tensor.ndim else tensor.reshape(1), *args, **kwargs)


def shard_orig_param_state(original: Original, info: Any, fqn: str, state: Any, /) -> Any:
    if state and not whole_shape(info.handle, info.param_indices[fqn]) and has_shards(info.handle):
        state = with_one_dimension(state)
    return original(info, fqn, state)


def flatten_optim_state(original: Original, info: Any, states: Any, names: Any, /, *args: Any, **kwargs: Any) -> Any:
    if scalars := [name for at, name in enumerate(names) if name in states and not whole_shape(info.handle, at)]:
        states = {**states, **{name: with_one_dimension(states[name]) for name in scalars}}
    return original(info, states, names, *args, **kwargs)


def flatten_tensor_optim_state(
    original: Original, state: str, values: Any, names: Any, shapes: Any, /, *args: Any
) -> Any:
    return original(state, values, names, [shape or type(shape)([1]) for shape in shapes], *args)


def with_one_dimension(state: dict[str, Any]) -> dict[str, Any]:
    moments = [name for name, value in state.items() if name not in COUNTERS and getattr(value, "ndim", None) == 0]
    note(FSDP1_SCALARS.id, "a scalar parameter's moments are loaded as such, and not as step counts")
    return state | {name: state[name].reshape(1) for name in moments}


FSDP1_SCALARS = Patch(
    id="scalar-parameters-fsdp1",
    fixes="FSDP1 trains, saves and resumes a model with a scalar parameter",
    symptom="ValueError: FSDP doesn't support scalar parameters. Change ... to a 1D tensor with numel equal to 1.",
    cause="""
        FSDP1 refuses a parameter with no dimensions, such as CLIP's `logit_scale`, though it can flatten one. Past
        that check it fails on the stride, in a sharded state dict, and by taking the parameter's Adam moments for a
        step count when they are loaded. Delete this patch when FSDP1 supports scalars.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/pull/132934",
    targets=(
        Wrap(FSDP1_INIT, "_verify_managed_params", verify_managed_params, optional=True),
        Wrap(
            "torch.distributed.fsdp._flat_param",
            "_is_truly_contiguous",
            is_truly_contiguous,
            when={"torch": Range("2.5")},
            optional=True,
        ),
        Wrap("torch.distributed.fsdp._fsdp_extensions", "_ext_chunk_tensor", chunk),
        Wrap("torch.distributed.fsdp._fsdp_extensions", "_ext_chunk_dtensor", chunk),
        Wrap(FSDP1_OPTIM, "_shard_orig_param_state", shard_orig_param_state),
        Wrap(FSDP1_OPTIM, "_flatten_optim_state", flatten_optim_state),
        Wrap(FSDP1_OPTIM, "_flatten_tensor_optim_state", flatten_tensor_optim_state),
    ),
)


_models: "weakref.WeakSet[UnitState]" = weakref.WeakSet()  # those that have a scalar


def verify_managed_param(original: Original, name: str, param: Any) -> Any:
    return original(name, param) if param.ndim else None


def get_managed_states(original: Original, modules: Any, *args: Any, **kwargs: Any) -> Any:
    parameters, buffers = original(modules, *args, **kwargs)
    if not (scalars := {parameter for parameter in parameters if parameter.ndim == 0}):
        return parameters, buffers
    note(FSDP2_SCALARS.id, "scalar parameters stay whole on every rank, and their gradients are averaged")
    for module in modules:
        if names := [name for name, parameter in module._parameters.items() if parameter in scalars]:
            kept_whole[module] = names
    # Like a buffer, a scalar is only moved to the device.
    return [parameter for parameter in parameters if parameter.ndim], [*buffers, *scalars]


class Scalars(Handler):
    fsdp = 2

    @classmethod
    def start(cls, model: ShardedModel) -> "Scalars | None":
        if not kept_whole:
            return None
        if not (slots := [(module, name) for module in model.module.modules() for name in kept_whole.get(module, ())]):
            return None
        from fsdp_compat.features.training.unsharded_parameters import Averaged

        scalars = Averaged(slots, data_parallel_groups(model.root), device_of(model.root))
        scalars.in_every_pass = True
        average_with(model.root, FSDP2_SCALARS.id, scalars)
        _models.add(model.root)
        return cls(model)

    def after_backward(self) -> None:
        if any(map(has_own_divisor, self.model.groups)):
            raise FsdpCompatError(
                "A scalar parameter's gradient is averaged, and this model sets its own gradient divide factor. Give "
                "the parameter the shape (1,), so that FSDP2 reduces it like the others."
            )


def unscale(original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """One call cannot take both shards and whole gradients. Every rank finds the same overflow in the scalars."""
    params = [param for group in optimizer.param_groups for param in group["params"]] if _models else []
    kinds = [[param for param in params if is_dtensor(param) is wanted] for wanted in (True, False)]
    if not all(kinds):
        return original(scaler, optimizer, *args, **kwargs)
    overflows: dict[Any, Any] = {}
    for alike in kinds:
        part = SimpleNamespace(param_groups=[{"params": alike}])
        for device, found in original(scaler, part, *args, **kwargs).items():
            overflows[device] = overflows.get(device, 0) + found
    return overflows


FSDP2_SCALARS = Patch(
    id="scalar-parameters-fsdp2",
    fixes="FSDP2 trains a model with a scalar parameter",
    symptom=("ValueError: fully_shard doesn't support scalar parameters. Change ... to a 1D tensor"),
    after=(
        "safe-fsdp2-units",
        "unused-parameters",
    ),
    cause="""
        `fully_shard` refuses a parameter with no dimensions, such as CLIP's `logit_scale`: it has none to shard. Here
        every rank keeps the scalar as a plain tensor, and its gradient is averaged when backward ends. Delete this
        patch when FSDP2 supports scalars.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4")},
    collective="only in a model with scalar parameters: one all-reduce of two numbers a scalar after each backward",
    upstream="https://github.com/pytorch/pytorch/pull/132934",
    targets=(
        Wrap(FSDP2_INIT, "_verify_managed_param", verify_managed_param, optional=True),
        Wrap(FSDP2_INIT, "_get_managed_states", get_managed_states),
        Wrap("torch.amp.grad_scaler", "GradScaler._unscale_grads_", unscale),
        *events.each_model(Scalars),
        *events.each_model(Averaging),
    ),
)
