"""accelerate's mixed precision has FSDP round every float input, where one process relies on autocast.

Timesteps and regression targets so lose all but three digits. Here a pass's fp32 inputs stay as they are, and an
operation that refuses them beside 16-bit tensors gets one dtype. An input goes back to FSDP's cast once a pass has
shown that this changes nothing, as with an image or a mask. Under FSDP2 accelerate also leaves autocast out, so a
model's own fp32 tensors get the same help. Delete this patch when accelerate casts no input and gives FSDP2 autocast.
"""

import functools
import sys
from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.precision import passes
from fsdp_compat.fsdp.function_modes import is_compiled, storage_of
from fsdp_compat.fsdp.states import UnitState, fsdp_version, is_root, precision_of, state_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.tensors import map_tensors
from fsdp_compat.fsdp.units import is_fsdp2, uncompiled

BY_ACCELERATE, INPUTS, MIXES = "_fsdp_compat_by_accelerate", "_fsdp_compat_inputs", "_fsdp_compat_mixes_dtypes"


def set_mixed_precision(original: Original, plugin: Any, mixed_precision: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = plugin.mixed_precision_policy
    result = original(plugin, mixed_precision, *args, **kwargs)
    if chosen is None and mixed_precision in ("bf16", "fp16"):
        vars(plugin.mixed_precision_policy)[BY_ACCELERATE] = True
    return result


def cast_root_input(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(state, module, args, kwargs)
    if not (kept := keep_inputs(state, module, args, kwargs)):
        return result
    given = iter(tensors_in((args, kwargs)))
    return map_tensors(lambda cast: exact if storage_of(exact := next(given)) in kept else cast, result)


def prepare_fsdp2(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 may copy the policy."""
    model = original(accelerator, model, *args, **kwargs)
    if hasattr(accelerator.state.fsdp_plugin.mixed_precision_policy, BY_ACCELERATE):
        for root in filter(is_fsdp2, (model, uncompiled(model))):
            vars(state_of(root))[BY_ACCELERATE] = True
    return model


def root_pre_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = original(state, module, args, kwargs)
    if is_root(state):
        passes.end(state)  # a pass that was interrupted
        keep_inputs(state, module, args, kwargs)
    return args, kwargs


def cast_tensor(original: Original, dtype: Any, x: Any) -> Any:
    """FSDP2 casts the inputs of every unit."""
    mode = passes.current()
    return x if mode and hasattr(x, "untyped_storage") and storage_of(x) in mode.inputs else original(dtype, x)


def keep_inputs(root: UnitState, module: Any, args: Any, kwargs: Any) -> dict[int, Any]:
    """Returns those that must not be cast, by storage."""
    policy = precision_of(root)
    if BY_ACCELERATE not in vars(policy if fsdp_version(root) == 1 else root):
        return {}
    import torch

    from fsdp_compat.features.precision.inputs import Inputs, Use, watch

    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.dtype is torch.float32 and storage_of(tensor)]
    known, call = vars(root).setdefault(INPUTS, {}), (module.training, len(args), *kwargs, len(floats))
    inputs = known.get(call) or known.setdefault(call, Inputs(floats, policy.param_dtype))
    kept, watched = inputs.by_storage(floats, Use.UNSEEN, Use.EXACT), inputs.by_storage(floats, Use.UNSEEN)
    if not kept:
        help_own_tensors(root, module)
        return {}
    mode, at_end = passes.mend(root)
    seen: dict[int, Use] = {}
    mode.inputs, mode.watch = kept, functools.partial(watch, watched, seen) if watched else None

    @at_end.callback
    def learn() -> None:
        mode.watch = None
        if not mode.was_traced:  # a compiled graph does not show what it does with them
            inputs.learn(floats, seen)
        if Use.EXACT in inputs.uses or mode.was_traced or mode.has_mended:
            announce(PATCH.id, "mixed precision does not round fp32 inputs, such as timesteps and targets")
        else:
            vars(root).setdefault(MIXES, {}).setdefault(module.training, False)

    return kept


def help_own_tensors(root: UnitState, module: Any) -> None:
    """Under FSDP2, in the first pass of training and of evaluation, and in later ones if that needed it."""
    mixes = vars(root).setdefault(MIXES, {})
    if module.training not in mixes and (fsdp_version(root) == 1 or does_without(module)):
        mixes[module.training] = False
    if not mixes.get(module.training, True):
        return
    mode, at_end = passes.mend(root)

    @at_end.callback
    def learn() -> None:
        mixes.setdefault(module.training, mode.has_mended or mode.was_traced)
        if mode.has_mended:
            note(PATCH.id, "an operation that refuses the model's own fp32 tensor gets one dtype")


def does_without(model: Any) -> bool:
    """transformers' models cast what they compute in fp32, but not peft's prompts. A graph would be traced anew."""
    library = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    has_prompts = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return any(is_compiled(module) or (isinstance(module, library) and not has_prompts) for module in model.modules())


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


PATCH = Patch(
    id="float-inputs",
    fixes="accelerate's mixed precision leaves fp32 inputs unrounded, and FSDP2 accepts a model's own fp32 tensors",
    symptom="With bf16 a diffusion or regression model is less exact, or: mat1 and mat2 must have the same dtype",
    signatures=(r"mat1 and mat2 must have the same dtype, but got Float and (BFloat16|Half)",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range(), "torch": Range()},
    targets=(
        Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_mixed_precision", set_mixed_precision),
        Wrap(FSDP1_RUNTIME, "_root_cast_forward_input", cast_root_input),
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_fsdp2, when={"accelerate": Range("1.6")}),
        Wrap(FSDP2_STATE, "FSDPState._root_pre_forward", root_pre_forward, when=HAS_FSDP2),
        Wrap(FSDP2_STATE, "_cast_fp_tensor", cast_tensor, when=HAS_FSDP2, only_here=True),
        *passes.targets(),
    ),
)
