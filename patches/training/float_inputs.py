"""accelerate's mixed precision has FSDP round every float input, where one process relies on autocast.

Timesteps and regression targets so lose all but three digits. Under FSDP2 accelerate also leaves autocast out. Here
such inputs stay as they are, and FSDP2 gets autocast where a model may need it. Delete this patch when accelerate does
both.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features import exact_inputs
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import UnitState, is_root, precision_of, state_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.tensors import map_tensors
from fsdp_compat.fsdp.units import inner, is_fsdp2

BY_ACCELERATE, AUTOCAST, ENTERED = "_fsdp_compat_by_accelerate", "_fsdp_compat_autocast", "_fsdp_compat_entered"
UNROUNDED = "timesteps, targets and other small float inputs are not rounded by mixed precision"


def set_mixed_precision(original: Original, plugin: Any, mixed_precision: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = plugin.mixed_precision_policy
    result = original(plugin, mixed_precision, *args, **kwargs)
    if chosen is None and mixed_precision in ("bf16", "fp16"):
        vars(plugin.mixed_precision_policy)[BY_ACCELERATE] = True
    return result


def cast_root_input(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    result = original(state, module, args, kwargs)
    has_autocast = BY_ACCELERATE in vars(precision_of(state)) and "_original_forward" in vars(inner(module))
    if not has_autocast or not exact_inputs.mark(inner(module), args, kwargs):
        return result
    announce(PATCH.id, UNROUNDED)
    given: list[Any] = []
    map_tensors(given.append, (args, kwargs))
    given.reverse()
    return map_tensors(lambda cast: exact if exact_inputs.is_marked(exact := given.pop()) else cast, result)


def prepare_fsdp2(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(accelerator, model, *args, **kwargs)
    policy = accelerator.state.fsdp_plugin.mixed_precision_policy
    if accelerator.native_amp and is_fsdp2(model) and hasattr(policy, BY_ACCELERATE):
        vars(state_of(model))[AUTOCAST] = accelerator.autocast, exact_inputs.is_made_for_half_precision(model)
    return model


def root_pre_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = original(state, module, args, kwargs)
    if AUTOCAST in vars(state) and is_root(state):
        autocast, does_without = vars(state)[AUTOCAST]
        if (has_exact := exact_inputs.mark(module, args, kwargs)) or not does_without:
            announce(PATCH.id, UNROUNDED if has_exact else "the forward pass runs under autocast, as on one process")
            if ENTERED not in vars(state):  # this hook runs after an exception too
                module.register_forward_hook(lambda *_: leave_autocast(state), always_call=True)
            vars(state).setdefault(ENTERED, []).append(context := autocast())
            context.__enter__()
    return args, kwargs


def leave_autocast(root: UnitState) -> None:
    if entered := vars(root).get(ENTERED):
        entered.pop().__exit__(None, None, None)


def cast_tensor(original: Original, dtype: Any, x: Any) -> Any:
    return x if exact_inputs.is_marked(x) else original(dtype, x)


PATCH = Patch(
    id="float-inputs",
    fixes="accelerate's mixed precision leaves timesteps and targets unrounded, and gives FSDP2 autocast",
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
        *events.after_forward(leave_autocast),
    ),
)
