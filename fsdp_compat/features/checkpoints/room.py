"""A save may borrow room on the disk that stock does not need. If the disk then runs out, it is made again without.

Only a write shows a quota: `disk_usage` reports the whole disk.
"""

import contextlib
import contextvars
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fsdp_compat.engine.messages import warn_once
from fsdp_compat.ranks.agreement import is_shared, on_any_rank

Result = TypeVar("Result")
_PROBE_BYTES = 2**18


@dataclass
class _Attempt:
    borrowed: bool = False
    ran_out: bool = False


_attempt: contextvars.ContextVar[_Attempt | None] = contextvars.ContextVar("attempt", default=None)
_short_disks: set[int] = set()  # remembered, or each later save would be written twice too


def size_of(files: Iterable[Path]) -> int:
    size = 0
    for file in files:
        with contextlib.suppress(OSError):  # another machine may have just moved it
            size += file.stat().st_size if file.is_file() else 0
    return size


def borrow(folder: Path, size: float) -> bool:
    """May the save take this many bytes more than stock would?"""
    if folder.stat().st_dev in _short_disks or shutil.disk_usage(folder).free <= size:
        return False
    if attempt := _attempt.get():
        attempt.borrowed = True
    return True


def notice(error: BaseException, folder: Path) -> None:
    """Find out if a save failed for lack of room. Call it before any of the save's files are cleared away."""
    if (attempt := _attempt.get()) and not attempt.ran_out:
        # torch.save gives no errno. safetensors gives it in words, and has removed its own file by now.
        words = os.strerror(errno.EDQUOT), f"(os error {errno.ENOSPC})"
        attempt.ran_out = any(word in str(error) for word in words) or _is_full(folder)


def retrying(save: Callable[[], Result], folder: Any, group: Any = None) -> Result:
    """Of nested calls only the outermost acts, since a rank that fails early never enters the others."""
    if _attempt.get():
        return save()
    token = _attempt.set(attempt := _Attempt())
    try:
        return save()
    except Exception as error:
        notice(error, Path(folder))
        facts = attempt.borrowed, attempt.ran_out
        if not all(on_any_rank(fact, group) if is_shared(error) else fact for fact in facts):
            raise
        _forget_frames(error)
    finally:
        _attempt.reset(token)
    _short_disks.add(nearest_folder(Path(folder)).stat().st_dev)
    warn_once(
        "the disk or its quota has no room for a second copy, so this save starts again, and saves now replace the "
        "earlier checkpoint as stock does. A failure or a kill in a save then costs that checkpoint; make room for two"
    )
    return save()


def _forget_frames(error: BaseException | None) -> None:
    """They hold the tensors of a spilled model, which gives its room back with the last of them."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def nearest_folder(path: Path) -> Path:
    """Return this folder, or the nearest above it that exists."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.is_dir())


def _is_full(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=nearest_folder(folder)) as probe:
            probe.write(os.urandom(_PROBE_BYTES))  # zeros take no room on a disk that compresses
            probe.flush()
            os.fsync(probe.fileno())  # NFS reports no sooner
    except OSError as error:
        return error.errno in (errno.EDQUOT, errno.ENOSPC)
    return False
