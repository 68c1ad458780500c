"""Notes which call wrote each file of tensors. Where every rank wrote one, each may hold its own shards."""

import inspect
import os
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.tensors import leaves
from fsdp_compat.rig.callers import is_called_by_script, whole_stack
from fsdp_compat.tools.verify.rank.watcher import Watcher
from fsdp_compat.tools.verify.saved_files import identity


def watch(watcher: Watcher) -> None:
    def note(file: Any) -> tuple[int, int] | None:
        """The file's identity, unless it is only a buffer."""
        if not isinstance(file, (str, os.PathLike)):
            getattr(file, "flush", lambda: None)()
            file = getattr(file, "name", None)
        if not isinstance(file, (str, os.PathLike)) or not os.path.isfile(file):
            return None
        place = whole_stack()
        call = place, watcher.count("saves", place)
        watcher.writer.write("saves", {call: (os.path.abspath(file), identity(file))})
        return identity(file)

    def save(original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        note(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))

    def dump(original: Original, obj: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        """A bare pickle cannot be read without running it, so a twin is written in torch's format."""
        original(obj, file, *args, **kwargs)
        if is_called_by_script() and any(map(torch.is_tensor, leaves(obj))) and (mark := note(file)):
            twin = Path(watcher.plan.folder, f"pickle-{watcher.count('pickles')}-rank{rig.rank()}.pt")
            inspect.unwrap(torch.save)(obj, twin)  # no patch may take it for the script's own save
            watcher.writer.write("twins", {mark: twin})

    intercept(torch, "save", save)
    intercept(safetensors.torch, "save_file", save)
    intercept(pickle, "dump", dump)
