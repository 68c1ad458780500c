"""Gives a model the weights that `from_pretrained` has skipped on this rank, from maps of its files."""

import contextlib
import pickle
import re
from collections.abc import Iterable
from typing import Any

import torch

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.features.loading.unread_weights import MappedFiles, untouched_zeros
from fsdp_compat.fsdp.tensors import edits_of

_BLANK, _PATCH = "_fsdp_compat_blank", "unsharded-second-model"
_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


class Sources(dict[str, Any]):
    """Holds mapped tensors by a parameter's name."""

    def __deepcopy__(self, memo: Any) -> "Sources":
        return self


class Blank:
    """Waits for a model's first call, or for its wrap."""

    def __init__(self, model: Module, sources: Sources, files: MappedFiles) -> None:
        self.modules, self.sources, self.files = dict(model.named_modules()), sources, files
        self.hooks = [module.register_forward_pre_hook(_before_first_call) for module in self.modules.values()]
        for module in self.modules.values():
            vars(module)[_BLANK] = self
        marks.on_undo(_PATCH, self, _convert_on_undo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        marks.on_undo(_PATCH, self, _convert_on_undo)  # a copy of the model waits too

    def end(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()
        for module in self.modules.values():
            del vars(module)[_BLANK]


def fill(model: Module, paths: list[str]) -> None:
    prefix = f"{model.base_model_prefix}."  # the files may hold the model with or without a head
    mapped = [entry for path in paths for entry in _mapped(path).items()]
    stored = {_renamed(model, key).removeprefix(prefix): tensor for key, tensor in mapped}
    names: dict[Any, list[str]] = {}  # a tied weight has several
    for name, tensor in model.state_dict(keep_vars=True).items():
        if type(tensor) in (torch.nn.Parameter, torch.Tensor) and not tensor.is_meta:
            names.setdefault(tensor, []).append(name)
    sources = Sources()
    for tensor, (first, *others) in names.items():
        found = (stored.get(name.removeprefix(prefix)) for name in (first, *others))
        source = next((source for source in found if source is not None and source.shape == tensor.shape), None)
        if source is not None and (source.dtype == tensor.dtype or type(tensor) is torch.Tensor):
            tensor.data = source.to(tensor.device, tensor.dtype)
        elif type(tensor) is torch.nn.Parameter and tensor.is_cpu:
            tensor.data = untouched_zeros(tensor.shape, tensor.dtype)
            if source is not None:
                sources[first] = source
    if sources:
        Blank(model, sources, MappedFiles(paths))


def leave_blank(modules: Iterable[Module]) -> None:
    for module in modules:
        if blank := vars(module).get(_BLANK):
            blank.end()


def _mapped(path: str) -> dict[str, Any]:
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    try:
        return torch.load(path, "cpu", mmap=True, weights_only=True)
    except (RuntimeError, pickle.UnpicklingError):  # a format that cannot be mapped
        return {}


def _renamed(model: Module, key: str) -> str:
    """Older files have other names, which transformers knows or the model declares."""
    for old, new in (_OLD_NAMES | (getattr(model, "_checkpoint_conversion_mapping", None) or {})).items():
        key = re.sub(old, new, key)
    return key


def _before_first_call(module: Module, inputs: Any) -> None:
    blank = vars(module)[_BLANK]
    blank.end()
    _convert(blank)


def _convert_on_undo(blank: Blank) -> None:
    if blank.hooks:
        with contextlib.suppress(FsdpCompatError):  # its files have changed, and its first call must still say so
            _convert(blank)
            blank.end()


def _convert(blank: Blank) -> None:
    """Fill the weights that are still blank."""
    for name, source in blank.sources.items():
        path, _, leaf = name.rpartition(".")
        parameter = blank.modules[path]._parameters.get(leaf)
        if parameter is None or parameter.is_meta or (not parameter.is_inference() and edits_of(parameter)):
            continue
        rows = slice(min(len(source), len(parameter))) if source.dim() else ...  # an embedding may have been resized
        if parameter.data[rows].any():  # the user has given it values
            continue
        blank.files.check()
        parameter.data[rows] = source[rows]
