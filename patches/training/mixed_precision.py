"""Buffers and inputs that FSDP's mixed precision rounds, and one process's does not."""

import sys
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Accelerator, DType, FsdpPlugin, Module, Tensor
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.precision import casts, passes
from fsdp_compat.features.training.precision.declared import declared_fp32
from fsdp_compat.features.training.precision.norms import is_plain_norm
from fsdp_compat.features.training.precision.passes import MendedPasses
from fsdp_compat.fsdp import compiling, events
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import precision_of, state_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME
from fsdp_compat.fsdp.tensors import tensors_in
from fsdp_compat.fsdp.units import is_fsdp2, modules_in, uncompiled

_IMPLIED, _WIDE = "_fsdp_compat_implied", "_fsdp_compat_wide_buffers"


def mark_implied_policy(original: Original, plugin: FsdpPlugin, *args: Any, **kwargs: Any) -> None:
    before = plugin.mixed_precision_policy
    original(plugin, *args, **kwargs)
    policy = plugin.mixed_precision_policy
    if policy is not before and not isinstance(before, dict) and hasattr(policy, "buffer_dtype"):
        marks.mark(BUFFERS.id, policy, _IMPLIED)


def buffers_and_dtypes(original: Original, state: Any, root_module: Module) -> Any:
    buffers, dtypes = original(state, root_module)
    narrowed = {id(buffer) for buffer, dtype in zip(buffers, dtypes, strict=True) if is_narrowed(buffer, dtype)}
    if not narrowed:
        return buffers, dtypes
    cast_to = dict(zip(map(id, buffers), dtypes, strict=True))
    held = [
        (module, name, buffer)
        for module in root_module.modules()
        for name, buffer in module._buffers.items()
        if id(buffer) in narrowed
    ]
    if not getattr(state.mixed_precision, _IMPLIED, False):
        for module, name, buffer in held:
            if buffer.dim() and is_constant(module, name) and is_rounded(buffer, cast_to[id(buffer)]):
                warn_once(
                    f"the mixed precision policy's buffer_dtype also applies to {name}, which transformers makes in "
                    "fp32. To leave it so, set buffer_dtype=torch.float32."
                )
                break
        return buffers, dtypes
    declared = declared_fp32(root_module)
    kept = {
        (module, name): buffer
        for module, name, buffer in held
        if (module, name) in declared or needs_its_dtype(module, name, cast_to[id(buffer)])
    }
    if not kept:
        return buffers, dtypes
    announce(BUFFERS.id, f"mixed precision does not round the buffer {next(iter(kept))[1]}")
    unexpected = [holder for holder in kept if holder not in declared and not is_constant(*holder)]
    marks.mark(BUFFERS.id, state, _WIDE, unexpected)
    cast_to.update({id(buffer): buffer.dtype for buffer in kept.values()})
    return buffers, [cast_to[id(buffer)] for buffer in buffers]


class WideBuffers(Handler):
    fsdp = 1
    last_mode: Any = None
    needs_help = False  # then a pass would crash without it, whatever has been compiled since

    @classmethod
    def start(cls, model: ShardedModel) -> "WideBuffers | None":
        return cls(model) if hasattr(precision_of(model.root), _IMPLIED) else None

    def forward_begun(self, *_: Any) -> None:
        self.needs_help |= bool(self.last_mode and self.last_mode.has_mended)
        if vars(self.root).get(_WIDE) and (self.needs_help or not compiling.has_been_asked()):
            self.last_mode, _ = self.model.handlers[MendedPasses].mend()
            self.last_mode.wide_buffers = {id(module._buffers.get(name)) for module, name in vars(self.root)[_WIDE]}


def is_constant(module: Module, name: str) -> bool:
    """transformers' own frequencies and scales, which its code casts wherever they meet an activation."""
    is_unsaved = name in module._non_persistent_buffers_set
    return type(module).__module__.startswith("transformers.") and is_unsaved


def needs_its_dtype(module: Module, name: str, dtype: DType) -> bool:
    buffer = module._buffers[name]
    if is_constant(module, name):
        return is_rounded(buffer, dtype)
    if compiling.has_been_asked():  # compiled code gets no help with two dtypes
        return False
    if name in module._non_persistent_buffers_set and is_rounded(buffer, dtype):
        return True
    is_of_library = type(module).__module__.startswith(("torch.", "torchvision.", "transformers.", "timm."))
    if is_of_library and len(module._buffers) > 1 and not module._modules:  # a frozen norm would widen the activations
        return is_plain_norm(module)
    return is_rounded(buffer, dtype) or is_blank(buffer)


def is_narrowed(buffer: Tensor, dtype: DType) -> bool:
    import torch

    narrows = dtype is not None and buffer.is_floating_point() and dtype.itemsize < buffer.element_size()
    return narrows and buffer.layout == torch.strided and not buffer.is_meta


def is_rounded(buffer: Tensor, dtype: DType) -> bool:
    """A table is rounded like a weight. In fp32 it would widen the activations."""
    return buffer.dim() <= 1 and not buffer.equal(buffer.to(dtype).to(buffer.dtype))


def is_blank(buffer: Tensor) -> bool:
    """Does it hold nothing yet, as a counter or a running average at its start? A table is a mask or a cache."""
    if not buffer.numel() or buffer.numel() not in (1, *buffer.shape):  # a vector may be shaped for broadcasting
        return False
    low, high = (bound.item() for bound in buffer.aminmax())
    return low in (0, 1) if buffer.numel() == 1 else low == high


BUFFERS = Patch(
    id="buffer-precision",
    fixes="FSDP1's mixed precision does not round rotary frequencies, noise schedules, counters or running averages",
    symptom="With bf16=True under FSDP1, inv_freq becomes bfloat16 and the loss on long sequences is worse",
    cause="""
        accelerate turns `mixed_precision="bf16"` into an FSDP1 policy that casts every buffer as well. One process
        leaves buffers alone. Rounded rotary frequencies put far positions off by whole radians, and a running average
        stops moving. Here a buffer keeps its dtype if it is a vector whose values the cast would change, or that
        holds just a starting value, or if the model declares it fp32. An operation that then refuses it beside 16-bit
        tensors gets one dtype. A table, which in fp32 would widen the activations, is still cast. A `buffer_dtype`
        that the user wrote stands. Delete this patch when accelerate's default leaves buffers alone.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    upstream="https://github.com/huggingface/accelerate/pull/2544",
    targets=(
        Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_mixed_precision", mark_implied_policy),
        Wrap(FSDP1_RUNTIME, "_get_buffers_and_dtypes_for_computation", buffers_and_dtypes),
        *events.each_model(WideBuffers),
        *passes.targets(),
    ),
)


BY_ACCELERATE = "_fsdp_compat_by_accelerate"


def mark_accelerates_policy(
    original: Original, plugin: FsdpPlugin, mixed_precision: Any, *args: Any, **kwargs: Any
) -> Any:
    chosen = plugin.mixed_precision_policy
    result = original(plugin, mixed_precision, *args, **kwargs)
    if chosen is None and mixed_precision in ("bf16", "fp16"):
        marks.mark(INPUTS.id, plugin.mixed_precision_policy, BY_ACCELERATE)
    return result


def cast_root_input(original: Original, state: Any, module: Module, args: Any, kwargs: Any) -> Any:
    result = original(state, module, args, kwargs)
    if not (inputs := FloatInputs.of(state)):
        return result
    pairs = list(zip(tensors_in(result), tensors_in((args, kwargs)), strict=True))
    if any(cast is not given for cast, given in pairs):  # autocast leaves out some operations, such as norms on a CPU
        inputs.help_own_tensors()
    for cast, given in pairs:
        casts.with_values(cast, given)
    return result


def prepare_fsdp2(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 may copy the policy."""
    model = original(accelerator, model, *args, **kwargs)
    if hasattr(accelerator.state.fsdp_plugin.mixed_precision_policy, BY_ACCELERATE):
        for root in filter(is_fsdp2, (model, uncompiled(model))):
            marks.mark(INPUTS.id, state_of(root), BY_ACCELERATE)
    return model


class FloatInputs(Handler):
    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.mixes: dict[bool, bool] = {}  # by the model's `training`: has a pass needed help?

    @classmethod
    def start(cls, model: ShardedModel) -> "FloatInputs | None":
        marked = precision_of(model.root) if model.fsdp == 1 else model.root
        return cls(model) if BY_ACCELERATE in vars(marked) else None

    def inputs_ready(self, args: Any, kwargs: Any) -> None:
        if self.model.fsdp == 2:
            self.model.handlers[MendedPasses].after_forward()  # the last pass may have been interrupted
            self.help_own_tensors()
            casts.given.clear()
            casts.given.update(map(id, tensors_in((args, kwargs))))

    def after_forward(self) -> None:
        casts.given.clear()

    def help_own_tensors(self) -> None:
        """It helps in the first pass of training and of evaluation, and in later ones if that needed it."""
        module = self.model.module
        if module.training not in self.mixes and does_without(module):
            self.mixes[module.training] = False
        if not self.mixes.get(module.training, True) or compiling.has_been_asked():  # a mode would break its graphs
            return
        mode, at_end = self.model.handlers[MendedPasses].mend()

        @at_end.callback
        def learn() -> None:
            self.mixes.setdefault(module.training, mode.has_mended)
            if mode.has_mended:
                note(INPUTS.id, "an operation that refuses the model's own fp32 tensor gets one dtype")


def does_without(model: Module) -> bool:
    """transformers' models cast what they compute in fp32. peft's prompts and a user's own modules may not."""
    library = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    kinds = set(map(type, modules_in(model)))
    has_prompts = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    return not has_prompts and any(issubclass(kind, library) for kind in kinds) and all(map(runs_library_code, kinds))


def runs_library_code(kind: type) -> bool:
    home = getattr(getattr(kind, "forward", None), "__module__", None) or ""
    return home.startswith(("torch.", "transformers.", "peft.", "bitsandbytes."))


INPUTS = Patch(
    id="float-inputs",
    fixes="with accelerate's mixed precision, fp32 arithmetic gets unrounded inputs, and FSDP2 accepts fp32 tensors",
    symptom="With bf16 a diffusion or regression model is less exact, or: mat1 and mat2 must have the same dtype",
    cause="""
        accelerate's mixed precision has FSDP round every float input, where one process relies on autocast. Timesteps
        and regression targets so lose all but three digits. Such an input is still cast, and gets its values back
        where the model computes with it in fp32. Under FSDP2 accelerate also leaves autocast out, so an operation
        that refuses the model's own fp32 tensor gets one dtype. Delete this patch when accelerate casts no input and
        gives FSDP2 autocast.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range(), "torch": Range()},
    targets=(
        Wrap(
            "accelerate.utils.dataclasses",
            "FullyShardedDataParallelPlugin.set_mixed_precision",
            mark_accelerates_policy,
        ),
        Wrap(FSDP1_RUNTIME, "_root_cast_forward_input", cast_root_input),
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_fsdp2, when={"accelerate": Range("1.6")}),
        casts.FSDP2_CAST,
        *events.each_model(FloatInputs),
        *passes.targets(),
    ),
)
