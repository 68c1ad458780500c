"""A base model that bitsandbytes has quantized."""

import contextlib
import copy
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.param_groups import holds_packed, is_rewrapped
from fsdp_compat.fsdp.quantized import as_weight, is_4bit, is_8bit, is_packed, keep_scales
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP2_PARAM, HAS_FSDP2
from fsdp_compat.fsdp.tensors import integers_as_parameters
from fsdp_compat.fsdp.units import is_managed, modules_in

NEVER_CAST = "mixed precision leaves quantized weights as they are stored"


def init_handle(original: Original, handle: Any, params: Any, module: Module, /, *args: Any, **kwargs: Any) -> None:
    own, dtype = set(params), args[3]  # mixed precision's
    layers = [
        layer for layer in modules_in(module) if is_packed(layer, "weight") and layer._parameters.get("weight") in own
    ]
    if layers:
        note(PACKED_WEIGHTS.id, "quantized weights are sharded as they are stored")
        stored = layers[0].weight.dtype
        would_cast = dtype not in (None, stored)
        if len(layers) < len(own) and (would_cast or not stored.is_floating_point):
            raise FsdpCompatError(
                f"FSDP1 cannot keep quantized weights, stored as {stored}, in one unit with others. Use auto wrap, "
                "which parts them, or set bnb_4bit_quant_storage to the dtype that the model computes in."
            )
        if would_cast:
            if stored.is_floating_point:
                announce(PACKED_WEIGHTS.id, NEVER_CAST)
            dtype = None
        for layer in layers:
            keep_scales(layer, layer.weight)
    original(handle, params, module, *args[:3], dtype, *args[4:], **kwargs)


def validate_tensors(original: Original, handle: Any, tensors: Any) -> Any:
    first = tensors[0]
    is_quantized = type(first).__module__.startswith("bitsandbytes") and not first.is_floating_point()
    if is_quantized and all((tensor.dtype, tensor.device) == (first.dtype, first.device) for tensor in tensors):
        return first.dtype, False, first.device
    return original(handle, tensors)


def padding(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch would make a trainable parameter of it."""
    from torch import nn

    tensor = original(*args, **kwargs)
    return tensor if tensor.is_floating_point() else nn.Parameter(tensor, requires_grad=False)


def write_back(original: Original, handle: Any) -> Any:
    """A 4-bit layer wraps its weight anew in each pass, which SHARD_GRAD_OP would take for an edit."""
    return False if is_rewrapped(handle) else original(handle)


def init_fsdp2_param(original: Original, state: Any, param: Any, module_info: Any, *args: Any, **kwargs: Any) -> None:
    if not is_packed(module_info.module, module_info.param_name):
        return original(state, param, module_info, *args, **kwargs)
    keep_scales(module_info.module, param)
    with integers_as_parameters():
        return original(state, param, module_info, *args, **kwargs)


def init_dtype_attrs(original: Original, param: Any, *args: Any, **kwargs: Any) -> None:
    original(param, *args, **kwargs)
    if param.param_dtype and holds_packed(param):
        announce(PACKED_WEIGHTS.id, NEVER_CAST)
        param.param_dtype = None


def prepare_fsdp2(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for layer in filter(is_4bit, modules_in(model)):  # accelerate asks this, and leaves integer weights whole
            stack.enter_context(overriding(layer.weight, {"is_floating_point": lambda: True}))
        return original(accelerator, model, *args, **kwargs)


def update_plugin(original: Original, *args: Any) -> None:
    model, accelerator = args if len(args) == 2 else (args[0].model, args[0].accelerator)
    plugin: Any = getattr(accelerator.state, "fsdp_plugin", None)
    chosen = plugin and plugin.mixed_precision_policy
    original(*args)
    stored = {layer.quant_storage for layer in modules_in(model) if is_4bit(layer)} if plugin else set()
    if stored and stored != {model.dtype} and plugin.mixed_precision_policy is not chosen:
        announce(PACKED_WEIGHTS.id, "bnb_4bit_quant_storage does not decide which dtype the model computes in")
        plugin.mixed_precision_policy = chosen


PACKED_WEIGHTS = Patch(
    id="packed-weights",
    fixes="a quantized base is sharded and never cast, whatever bnb_4bit_quant_storage is",
    symptom="ValueError: Cannot flatten integer dtype tensors\nQLoRA starts at a high loss, or saves no memory",
    signatures=("non-floating frozen Params4bit",),
    needs=("safe-fsdp1-units",),
    cause="""
        FSDP takes bitsandbytes' packed weights for numbers: mixed precision corrupts those stored as floats. Those
        stored as integers are refused, or left whole on every rank. Trainer also takes the storage for the dtype to
        compute in. Here packed weights are sharded as they are. Delete this patch when FSDP can shard opaque bytes.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"bitsandbytes": Range(), "torch": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/3983",
    targets=(
        Wrap(FSDP1_HANDLE, "FlatParamHandle.__init__", init_handle, arguments=("mp_param_dtype",)),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._validate_tensors_to_flatten", validate_tensors),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._writeback_orig_params", write_back),
        Wrap(FSDP1_HANDLE, "_construct_padding_tensor", padding),
        Wrap(FSDP2_PARAM, "FSDPParam.__init__", init_fsdp2_param, when=HAS_FSDP2),
        Wrap(FSDP2_PARAM, "FSDPParam.init_dtype_attrs", init_dtype_attrs, when=HAS_FSDP2),
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_fsdp2, when={"accelerate": Range("1.6")}),
        Wrap("transformers.trainer", "Trainer._fsdp_qlora_plugin_updates", update_plugin, optional=True),
        Wrap("transformers.trainer", "update_fsdp_plugin_peft", update_plugin, optional=True, only_here=True),
    ),
)


def forward(original: Original, layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    # A layer that FSDP ignores still has its reference.
    if not is_managed(layer) or not is_8bit(layer) or layer.state.CB is not None or layer.state.SCB is None:
        return original(layer, *args, **kwargs)
    note(INT8_BASE.id, "8-bit layers compute with the gathered weight")
    layer.weight = weight = as_weight(layer, layer.weight.data)  # until FSDP reshards it
    layer.state.SCB = layer.state.SCB.to(weight.device)
    state = copy.copy(layer.state)  # the backward pass holds this one, and FSDP refills the storage for it
    state.CB = weight.data
    with overriding(layer, {"state": state}):
        return original(layer, *args, **kwargs)


def prepare_model(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Every rank has read the weights to quantize them. accelerate knows that of 4-bit models only."""
    if not any(map(is_8bit, modules_in(model))) or any(parameter.is_meta for parameter in model.parameters()):
        return original(accelerator, model, *args, **kwargs)
    with overriding(accelerator.state.fsdp_plugin, {"cpu_ram_efficient_loading": False}):
        return original(accelerator, model, *args, **kwargs)


INT8_BASE = Patch(
    id="int8-base",
    fixes="a base loaded with load_in_8bit is sharded, and trains",
    symptom="AttributeError: 'Parameter' object has no attribute 'CB'",
    needs=("packed-weights",),
    after=("ram-efficient-ties", "ram-efficient-buffers"),
    cause="""
        bitsandbytes' 8-bit layer keeps a second reference to its whole weight, and computes with that. It looks for
        the reference on the parameter, which FSDP replaces. Here each call uses the weight that FSDP has gathered.
        Delete this patch when the layer reads its own `weight`, as the 4-bit one does.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"bitsandbytes": Range(), "torch": Range()},
    targets=(
        Wrap("bitsandbytes.nn.modules", "Linear8bitLt.forward", forward),
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model, when={"accelerate": Range("1.6")}),
    ),
)
