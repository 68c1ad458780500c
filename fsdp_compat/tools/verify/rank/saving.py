"""Notes which call wrote each file of tensors. Where every rank wrote one, each may hold its own shards."""

import os
from typing import Any

import safetensors.torch
import torch

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.callers import whole_stack
from fsdp_compat.tools.verify.rank.watcher import Watcher
from fsdp_compat.tools.verify.saved_files import identity


def watch(watcher: Watcher) -> None:
    def save(original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        file: Any = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if not isinstance(file, (str, os.PathLike)):
            file.flush()
            file = getattr(file, "name", None)
        if isinstance(file, (str, os.PathLike)) and os.path.isfile(file):
            place = whole_stack()
            call = place, watcher.count("saves", place)
            watcher.writer.write("saves", {call: (os.path.abspath(file), identity(file))})

    intercept(torch, "save", save)
    intercept(safetensors.torch, "save_file", save)
