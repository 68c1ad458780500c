"""The tensors that a transformers model asks to keep in fp32, whatever the dtype of the rest. Imports no torch."""

import re

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.units import Holder, modules_in, plain_name

_LIST = "_keep_in_fp32_modules_strict"


def declared_fp32(root: Module) -> set[Holder]:
    """Find the parameters and buffers that `from_pretrained` would load in fp32."""
    found: set[Holder] = set()
    for model in modules_in(root):
        # Wrappers such as peft's pass attributes on, but the patterns are for the names in the model itself.
        if patterns := vars(model).get(_LIST, getattr(type(model), _LIST, None)):
            pattern = _as_one(list(patterns))
            for path, module in model.named_modules():
                prefix = plain_name(path).replace(".base_layer", "")
                names = (*module._parameters, *module._buffers)
                found.update((module, name) for name in names if pattern.search(f"{prefix}.{name}"))
    return found


def _as_one(patterns: list[str]) -> re.Pattern[str]:
    """Before transformers 5 a pattern had to match whole parts of a name."""
    if versions.matches(transformers=versions.Range(fixed="5.0.0.dev0")):
        return re.compile(rf"(^|\.)({'|'.join(patterns)})($|\.)")
    return re.compile("|".join(patterns).replace("*", ".*"))
