"""Trainer's `checkpoint-N` folders. One is whole if and only if its state file is, which Trainer writes last.

Trainer names the folder itself and hands it to the user's overrides, so a save into it cannot be staged.
"""

import contextlib
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_compat.engine.overriding import overriding
from fsdp_compat.features.checkpoints import folders, room
from fsdp_compat.features.checkpoints.staging import flush_before_deleting
from fsdp_compat.features.checkpoints.trainers import STATE_FILE
from fsdp_compat.ranks.agreement import failing_together

EARLIER = ".earlier-"
_WRITTEN_BY_TRAINER = re.compile(
    r"(pytorch_model|model|adapter_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|(pytorch_model_fsdp|optimizer)(_\d+)?(_rank\d+)?(\.bin)?|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|trainer_state\.json"
)


def is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def newest_first(output_dir: Path) -> list[Path]:
    """Those that were set aside count too, each behind the folder that was to replace it."""
    names = (re.fullmatch(rf"(?:{EARLIER})?(checkpoint-(\d+))", path.name) for path in output_dir.glob("*"))
    steps = sorted({(-int(match[2]), match[1]) for match in names if match})
    return [output_dir / f"{prefix}{name}" for _, name in steps for prefix in ("", EARLIER)]


@contextlib.contextmanager
def replacing(folder: Path, writes_state: bool) -> Iterator[None]:
    """Every rank runs Trainer's save in this block. No checkpoint is deleted until this one is whole on every disk.

    A whole checkpoint in this folder waits under another name while it is written anew.
    """
    earlier = folder.with_name(EARLIER + folder.name)
    waits = has_met = False

    def meet(deletes: bool) -> None:
        nonlocal has_met
        has_met = True
        flush_before_deleting(folder, deletes)

    def before_rotating() -> None:
        # The others meet this rank after their save. They cannot if an override rotates first, to make room.
        if not has_met and (folder / STATE_FILE).exists():
            meet(True)

    try:
        with failing_together(f"making way for {folder} failed"):
            if dist.get_rank() == 0:
                waits = _set_aside(folder, earlier)
                if is_whole(earlier) and not is_whole(folder):  # a killed save may have set it aside
                    _copy_own_files(earlier, folder)
        with failing_together(f"making way for {folder} failed"):
            if writes_state and is_whole(folder):  # it could not be moved, or lies on another machine's disk
                (folder / STATE_FILE).write_text("")
        with failing_together(f"saving {folder} failed"), _deleting_state_first(before_rotating):
            yield
            deletes = dist.get_rank() == 0 and earlier.exists()
            if not has_met:
                meet(deletes)
            if deletes:
                _delete(earlier, ignore_errors=True)
    except BaseException as error:
        room.notice(error, folder)
        if waits and not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            earlier.rename(folder)
        raise


@contextlib.contextmanager
def _deleting_state_first(before: Callable[[], None]) -> Iterator[None]:
    """Trainer's rotation deletes a checkpoint's files in any order, and what a kill leaves could pass for whole."""
    with contextlib.ExitStack() as stack:
        for module in map(sys.modules.get, ("transformers.trainer", "transformers.trainer_utils")):
            if getattr(module, "shutil", None) is shutil:
                stack.enter_context(overriding(module, {"shutil": _Shutil(before)}))
        yield


class _Shutil:
    def __init__(self, before: Callable[[], None]) -> None:
        self._before = before

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, *args: Any, **kwargs: Any) -> None:
        self._before()
        _delete(*args, **kwargs)


def _delete(folder: Any, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(OSError):  # rmtree reports it, if it is asked to
        Path(folder, STATE_FILE).unlink()
    shutil.rmtree(folder, *args, **kwargs)


def _set_aside(folder: Path, earlier: Path) -> bool:
    if not is_whole(folder) or folder.is_symlink() or folders.leads_elsewhere(folder):
        return False
    if not room.borrow(folder, room.size_of(folder.rglob("*"))):
        return False
    _delete(earlier, ignore_errors=True)
    try:
        folder.rename(earlier)
    except OSError:
        return False
    return True


def _copy_own_files(earlier: Path, folder: Path) -> None:
    """The user's overrides may read or extend what they wrote there."""

    def left_out(parent: str, names: list[str]) -> list[str]:
        there = folder / Path(parent).relative_to(earlier)
        copied = [name for name in names if (there / name).is_file() or (there / name).is_symlink()]
        return copied + [name for name in names if there == folder and _WRITTEN_BY_TRAINER.fullmatch(name)]

    shutil.copytree(earlier, folder, symlinks=True, ignore=left_out, copy_function=shutil.copyfile, dirs_exist_ok=True)
