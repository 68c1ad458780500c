"""bitsandbytes' quantized weights. FSDP hands a layer bare bytes, so the scales that go with them stay on the layer."""

import sys
from typing import Any

from fsdp_compat.engine.library_types import Module


def is_packed(module: Module, name: str) -> bool:
    """Does the module hold quantized values under this name? Four-bit ones may lie in a float's bits."""
    return name == "weight" and (is_4bit(module) or is_8bit(module))


def is_4bit(module: Module) -> bool:
    return "quant_storage" in vars(module)


def is_8bit(module: Module) -> bool:
    return getattr(vars(module).get("state"), "has_fp16_weights", None) is False


def has_scales(module: Module) -> bool:
    return (module.quant_state if is_4bit(module) else module.state.SCB) is not None


def keep_scales(module: Module, weight: Any) -> None:
    """Move the weight's scales to its layer, and drop the references that would keep the weight whole."""
    if is_4bit(module):
        module.quant_state = getattr(weight, "quant_state", None) or module.quant_state
        module.support_avx512bf16_for_cpu = False  # or evaluation on such a CPU repacks the gathered copy in place
        if hasattr(held := module._parameters.get("weight"), "quant_state"):
            held.quant_state = module.quant_state
    else:
        if getattr(weight, "SCB", None) is not None:
            module.state.SCB = weight.SCB
        module.state.CB = weight.CB = weight.SCB = None


def as_weight(module: Module, data: Any) -> Any:
    """The layer's whole weight, of the class that bitsandbytes and peft look for."""
    bnb = sys.modules["bitsandbytes.nn.modules"]
    if is_8bit(module):
        return bnb.Int8Params(data, requires_grad=False, has_fp16_weights=False)
    state = module.quant_state
    form = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
    return bnb.Params4bit(data, quant_state=state, quant_storage=data.dtype, bnb_quantized=True, **form)


def load_scales(module: Module, saved: dict[str, Any]) -> None:
    """From the entries that the layer adds to a state dict, without their prefix."""
    if is_8bit(module):
        module.state.SCB = saved["SCB"].to(module.state.SCB)
    else:
        state = type(module.quant_state).from_dict(dict(saved), module.quant_state.absmax.device)
        module.quant_state = state
        keep_scales(module, None)
