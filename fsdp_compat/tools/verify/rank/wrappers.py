"""Keeps the script's own `FSDP` and checkpointing wrappers out of the model's sight, as one process has none.

They stay for the rest of the script, and each call of a block still goes through its wrapper.
"""

import contextlib
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.targets import CHECKPOINT_WRAPPER
from fsdp_compat.rig.callers import is_called_by_script
from fsdp_compat.tools.verify.rank.watcher import tensors_in
from fsdp_compat.tools.verify.records import Writer

_WRAPPERS = (FSDP, importlib.import_module(CHECKPOINT_WRAPPER).ActivationWrapper)


class HiddenWrappers:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._has_hidden, self._is_in_pass = writer, False, False
        self._wrapper_of: dict[Any, Any] = {}  # for each block that stands in its wrapper's place
        self._in_use: weakref.WeakSet[Any] = weakref.WeakSet()  # the script keeps attributes on these, so they stay
        intercept(torch.nn.Module, "__call__", self._call)
        intercept(FSDP, "forward", self._forward)
        for kind in _WRAPPERS:
            intercept(kind, "__setattr__", self._set)

    def _call(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module in self._wrapper_of:
            wrapper = self._wrapper_of.pop(module)
            try:
                return wrapper(*args, **kwargs)
            finally:
                self._wrapper_of[module] = wrapper
        if self._is_in_pass or isinstance(module, _WRAPPERS):
            return original(module, *args, **kwargs)
        with self._hidden_in(module):
            return original(module, *args, **kwargs)

    def _forward(self, original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """FSDP copies the caller's lists and dicts, which is needed only to move their tensors."""
        if any(tensor.device.type != rig.device().type for tensor in tensors_in((args, kwargs))):
            return original(wrapper, *args, **kwargs)
        self._note()
        return wrapper.module(*args, **kwargs)

    def _set(self, original: Original, wrapper: Any, name: str, value: Any) -> None:
        if is_called_by_script():
            self._in_use.add(wrapper)
        original(wrapper, name, value)

    @contextlib.contextmanager
    def _hidden_in(self, model: Any) -> Iterator[None]:
        places = list(self._places_in(model))
        for table, name, wrapper, block in places:
            self._note()
            table[name], self._wrapper_of[block] = block, wrapper
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False
            self._wrapper_of.clear()
            for table, name, wrapper, block in places:
                if table.get(name) is block:  # the model may have replaced it
                    table[name] = wrapper

    def _places_in(self, model: Any) -> Iterator[tuple[dict[str, Any], str, Any, Any]]:
        """Each wrapper's table of modules and name there, the wrapper, and the block inside it."""
        for parent in model.modules():
            if isinstance(parent, _WRAPPERS):
                continue
            for name, child in parent._modules.items():
                block = child
                while isinstance(block, _WRAPPERS) and block not in self._in_use:
                    block = next(block.children())
                if block is not child:
                    yield parent._modules, name, child, block

    def _note(self) -> None:
        if not self._has_hidden:
            self._has_hidden = True
            self._writer.write("facts", {"hid wrappers": True})
