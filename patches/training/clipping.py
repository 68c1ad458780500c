"""Clipping gradients that are shards."""

import contextvars
import itertools
import operator
import weakref
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import old_parameters
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.sharded_model import Handler, live_models
from fsdp_compat.fsdp.states import device_of
from fsdp_compat.fsdp.targets import FSDP2_INIT, HAS_FSDP2
from fsdp_compat.fsdp.tensor_table import SWAPS
from fsdp_compat.fsdp.tensors import is_compiling, is_dtensor, is_flattened, local_part, replicated
from fsdp_compat.fsdp.units import modules_in

HAS_DTENSORS = Demand()
_NEVER_CLIPS = 1e6  # a bound from here up only measures
_COMPARED = [2**power for power in range(11)]  # the calls that are checked: one may not be enough
_partial_norms = itertools.count()
_by_accelerate = contextvars.ContextVar("by_accelerate", default=False)
_wants_whole_norm = contextvars.ContextVar("wants_whole_norm", default=False)
_mixed_clips: "weakref.WeakKeyDictionary[Accelerator, int]" = weakref.WeakKeyDictionary()  # how many it has had


def clip_in_torch(
    original: Original,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_compiling():
        parameters = as_list(parameters)
    if not (any(map(is_flattened, parameters)) if is_compiling() else live_models()):
        return original(parameters, max_norm, norm_type, error_if_nonfinite, *args, **kwargs)
    from fsdp_compat.features.training import gradient_norms as norms
    from fsdp_compat.features.training.whole_norm import WholeNorm

    roots = [model.root for model in live_models() if model.fsdp == 1]
    params, fsdp1 = listed(parameters), norms.fsdp1_groups(roots)
    has_fsdp1_shards = any(id(param) in fsdp1 and param.requires_grad for param in params)
    if fsdp1 and not params:
        has_fsdp1_shards = norms.may_have_picked_none(roots)
    # One rank may measure alone, and a rank that holds nothing of a tensor may leave out the call for it.
    if has_fsdp1_shards and not _by_accelerate.get() and (max_norm >= _NEVER_CLIPS or hasattr(parameters, "grad")):
        has_fsdp1_shards = False
    meshes = {param.device_mesh if is_dtensor(param) else None for param in params if param.grad is not None}
    if not has_fsdp1_shards and len(meshes) < 2 and not any(map(norms.is_out_of_reach, params[:1])):
        given = params or parameters  # torch warns of a generator that is spent
        if meshes - {None}:
            HAS_DTENSORS.turn_on()
        token = _wants_whole_norm.set(True)
        try:
            return over_all_ranks(original(given, max_norm, norm_type, error_if_nonfinite, *args, **kwargs))
        finally:
            _wants_whole_norm.reset(token)
    if float(norm_type) <= 0:
        raise FsdpCompatError(f"sharded gradients cannot be clipped with norm_type={norm_type}. Use a positive one.")
    if has_fsdp1_shards:
        announce(BY_NORM.id, "clip_grad_norm_ uses the norm over all ranks and returns it; remove your own all-reduce")
    device = device_of(live_models()[0].root)
    norm = norms.clip(params, fsdp1, device, float(max_norm), float(norm_type), error_if_nonfinite)
    return norm.as_subclass(WholeNorm) if has_fsdp1_shards else norm


def total_norm(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch would reduce a copy of the norm to clip by, and return the one that is still to be reduced."""
    norm = original(*args, **kwargs)
    return over_all_ranks(norm) if not is_compiling() and _wants_whole_norm.get() else norm


def over_all_ranks(norm: Any) -> Any:
    whole = replicated(norm) if is_dtensor(norm) else norm
    if whole is not norm and next(_partial_norms) == 0 and norm.item() != whole.item():  # older torch reads a part
        announce(BY_NORM.id, "clip_grad_norm_ returns the norm over all ranks; remove any all-reduce of your own")
    return whole


def clip_in_accelerate(
    original: Original, accelerator: Accelerator, parameters: Any, max_norm: float, *args: Any, **kwargs: Any
) -> Any:
    if accelerator.distributed_type != "FSDP":
        return original(accelerator, parameters, max_norm, *args, **kwargs)
    import torch

    from fsdp_compat.features.training import gradient_norms as norms

    params = listed(parameters)
    # accelerate compares its models' lists with `==`, which raises for any other list of the same length.
    lists = ((model, list(model.parameters())) for model in accelerator._models)
    models = [model for model, own in lists if len(own) == len(params) and all(map(operator.is_, own, params))]
    unscales_twice = not models and (accelerator.scaler or not getattr(accelerator, "is_fsdp2", False))
    is_offloaded = bool(params) and params[0].is_cpu and accelerator.device.type != "cpu"
    if unscales_twice or (is_offloaded and norms.is_out_of_reach(params[0])):
        accelerator.unscale_gradients()
        token = _by_accelerate.set(True)
        try:
            return torch.nn.utils.clip_grad_norm_(params, max_norm, *args, **kwargs)
        finally:
            _by_accelerate.reset(token)
    with overriding(accelerator, {"_models": models}):
        norm = original(accelerator, params, max_norm, *args, **kwargs)
    if _mixed_clips.get(accelerator, 0) < _COMPARED[-1]:
        check_mixed_clip(accelerator, params, max_norm, norm)
    return norm


def clip_in_trainer(original: Original, trainer: Trainer, model: Module, max_norm: float) -> Any:
    norm = original(trainer, model, max_norm)
    check_mixed_clip(trainer.accelerator, model.parameters(), max_norm, norm)
    return norm


def check_mixed_clip(accelerator: Accelerator, parameters: Any, max_norm: float, norm: Any) -> None:
    """Newer libraries add up a norm for each mesh themselves, and take whole gradients to be the same on all ranks."""
    if accelerator.distributed_type != "FSDP" or is_compiling():
        return
    _mixed_clips[accelerator] = count = _mixed_clips.get(accelerator, 0) + 1
    if count not in _COMPARED:
        return
    from fsdp_compat.features.training.gradient_norms import compare_norms, widest_mesh

    trained = [parameter for parameter in parameters if parameter.requires_grad]
    is_settled = len({parameter.device_mesh if is_dtensor(parameter) else None for parameter in trained}) < 2
    if not is_settled and max_norm < _NEVER_CLIPS:
        is_settled = compare_norms(local_part(norm).float().to(accelerator.device), widest_mesh(trained), max_norm)
    if is_settled:
        _mixed_clips[accelerator] = _COMPARED[-1]


def as_list(parameters: Any) -> list[Any]:
    return [parameters] if hasattr(parameters, "grad") else list(parameters)


def listed(parameters: Any) -> list[Any]:
    given = as_list(parameters)
    params = old_parameters.current(given)
    if not all(map(operator.is_, given, params)):
        announce(BY_NORM.id, "a list of parameters from before sharding is clipped as the shards that replaced them")
    return params


def prepare_model(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    old_parameters.remember(modules_in(model))  # RAM-efficient loading replaces the parameters before FSDP2 sees them
    return original(accelerator, model, *args, **kwargs)


def get_managed_states(original: Original, modules: Any, *args: Any, **kwargs: Any) -> Any:
    old_parameters.remember(modules)
    return original(modules, *args, **kwargs)


BY_NORM = Patch(
    id="clip-grad-norm",
    fixes="clipping uses and returns the norm over all ranks, for any list of parameters",
    symptom="grad_norm differs from rank to rank, or is smaller than on one GPU",
    signatures=("No backend type associated with device type cpu",),
    after=("ram-efficient-ties",),
    cause="""
        torch's `clip_grad_norm_` sees only this rank's part of FSDP1's gradients, so each rank clips by another norm.
        accelerate avoids that only when it gets exactly `model.parameters()`. Under FSDP2 the norm that comes back is
        one rank's part on older torch. Delete this patch when neither FSDP1 nor that torch is supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective=(
        "one all-reduce of a number in each call of torch's clip_grad_norm_ on sharded gradients; under FSDP1 a "
        "meeting in the first call; and a comparison of the ranks' norms if whole gradients lie beside the shards"
    ),
    upstream="https://github.com/pytorch/pytorch/issues/72548",
    targets=(
        Wrap("torch.nn.utils.clip_grad", "clip_grad_norm_", clip_in_torch),
        Wrap("accelerate.accelerator", "Accelerator.clip_grad_norm_", clip_in_accelerate, when={"accelerate": Range()}),
        Wrap(
            "transformers.trainer",
            "Trainer._mixed_mesh_grad_norm",
            clip_in_trainer,
            when={"transformers": Range("5.7")},
            optional=True,
        ),
        # Through its package, so that the public alias `get_total_norm` is made first and stays as it is.
        Wrap(
            "torch.nn.utils",
            "clip_grad._get_total_norm",
            total_norm,
            when={"torch": Range("2.6")},
            only_here=True,
            demand=HAS_DTENSORS,
        ),
        *events.each_model(Handler),  # for `live_models`
        SWAPS,
        Wrap(FSDP2_INIT, "_get_managed_states", get_managed_states, when=HAS_FSDP2),
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model, when={"accelerate": Range("1.6")}),
    ),
)


def clip_grad_value(original: Original, accelerator: Accelerator, parameters: Any, clip_value: float) -> None:
    if accelerator.distributed_type != "FSDP":
        return original(accelerator, parameters, clip_value)
    note(BY_VALUE.id, "clip_grad_value_ clamps each rank's part of the gradients")
    accelerator.unscale_gradients()
    for parameter in listed(parameters):
        if parameter.grad is not None:
            local_part(parameter.grad).detach().clamp_(-float(clip_value), float(clip_value))


BY_VALUE = Patch(
    id="clip-grad-value",
    fixes="accelerator.clip_grad_value_ works under FSDP",
    symptom="Exception: DeepSpeed and FSDP1 do not support `clip_grad_value_`. Use `clip_grad_norm_` instead.",
    signatures=("DeepSpeed and FSDP +do not support `clip_grad_value_`",),
    needs=(BY_NORM.id,),  # which knows the parameters from before sharding
    cause="""
        accelerate refuses `clip_grad_value_` under FSDP1, though clamping each shard is exact. Delete this patch when
        accelerate allows it.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"accelerate": Range()},
    targets=(Wrap("accelerate.accelerator", "Accelerator.clip_grad_value_", clip_grad_value),),
)
