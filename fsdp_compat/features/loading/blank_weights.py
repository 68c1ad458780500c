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


class Waiting(list["Blank"]):
    """Holds the blanks of one model. A copy of some of its modules gets only theirs, and so copies no other module."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Waiting, ()


class Blank:
    """Makes a module wait for its model's first call, or for its wrap."""

    def __init__(self, module: Module, sources: Sources, files: MappedFiles, waiting: Waiting) -> None:
        self.module, self.sources, self.files, self.waiting = module, sources, files, waiting
        self.hook = module.register_forward_pre_hook(_before_first_call)
        vars(module)[_BLANK] = self
        self._wait()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._wait()  # a copy waits too

    def _wait(self) -> None:
        self.waiting.append(self)
        marks.on_undo(_PATCH, self, _convert_on_undo)

    def end(self) -> None:
        while self.waiting:
            blank = self.waiting.pop()
            blank.hook.remove()
            del vars(blank.module)[_BLANK]


def fill(model: Module, paths: list[str]) -> None:
    prefix = f"{model.base_model_prefix}."  # the files may hold the model with or without a head
    mapped = [entry for path in paths for entry in _mapped(path).items()]
    stored = {_renamed(model, key).removeprefix(prefix): tensor for key, tensor in mapped}
    names: dict[Any, list[str]] = {}  # a tied weight has several
    for name, tensor in model.state_dict(keep_vars=True).items():
        if type(tensor) in (torch.nn.Parameter, torch.Tensor) and not tensor.is_meta:
            names.setdefault(tensor, []).append(name)
    sources = {}
    for tensor, aliases in names.items():
        found = (stored.get(name.removeprefix(prefix)) for name in aliases)
        source = next((source for source in found if source is not None and source.shape == tensor.shape), None)
        if source is not None and (source.dtype == tensor.dtype or type(tensor) is torch.Tensor):
            tensor.data = source.to(tensor.device, tensor.dtype)
        elif type(tensor) is torch.nn.Parameter and tensor.is_cpu:
            tensor.data = untouched_zeros(tensor.shape, tensor.dtype)
            if source is not None:
                sources[tensor] = source
    if sources:
        files, waiting = MappedFiles(paths), Waiting()
        for module in model.modules():
            own = Sources({name: sources[p] for name, p in module._parameters.items() if p in sources})
            Blank(module, own, files, waiting)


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
    waiting = list(blank.waiting)
    blank.end()
    for each in waiting:
        _convert(each)


def _convert_on_undo(blank: Blank) -> None:
    with contextlib.suppress(FsdpCompatError):  # its files have changed, and its first call must still say so
        for each in blank.waiting:
            _convert(each)
        blank.end()


def _convert(blank: Blank) -> None:
    """Fill the weights that are still blank."""
    for name, source in blank.sources.items():
        parameter = blank.module._parameters.get(name)
        if parameter is None or parameter.is_meta or (not parameter.is_inference() and edits_of(parameter)):
            continue
        rows = slice(min(len(source), len(parameter))) if source.dim() else ...  # an embedding may have been resized
        if parameter.data[rows].any():  # the user has given it values
            continue
        blank.files.check()
        parameter.data[rows] = source[rows]
