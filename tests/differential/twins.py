"""A plain model's twins: one with other names for its arguments, buffers and lists, and one with no source."""

import functools
import re
import sys
import types
from pathlib import Path
from typing import Any

from fsdp_compat import rig
from tests.differential import plain

# `labels`, `loss` and `num_items_in_batch` stay, since Trainer itself goes by them.
_NAMES = "input_ids hidden_states timestep step extra inv_freq freqs_cis running_mean embedding head layers layer"
_NAMES += " experts expert router tasks tower"
_OTHER = {name: f"thing{number}" for number, name in enumerate(_NAMES.split())}
_USUAL = {other: name for name, other in _OTHER.items()}


def renamed(text: str) -> str:
    return re.sub(r"\w+", lambda word: _OTHER.get(word[0], word[0]), text)


def named_back(text: str) -> str:
    return re.sub(r"\w+", lambda word: _USUAL.get(word[0], word[0]), text)


@functools.cache
def models(twin: str) -> dict[str, Any]:
    """`plain.MODELS`, as this twin has them."""
    if twin == "none":
        return plain.MODELS
    text, module = Path(plain.__file__).read_text(), types.ModuleType("twin")
    if twin == "renamed":
        text, module.__file__ = renamed(text), str(rig.scratch() / f"twin{rig.rank()}.py")
        Path(module.__file__).write_text(text)
    sys.modules[module.__name__] = module
    exec(compile(text, getattr(module, "__file__", "<string>"), "exec"), vars(module))
    return {named_back(name): kind for name, kind in module.MODELS.items()}
