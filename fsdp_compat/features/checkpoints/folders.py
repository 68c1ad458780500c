"""File operations on a checkpoint's folder, ordered so that a kill between any two leaves no mixture that loads.

Several machines may do each of them at once on one disk, so any file may be gone by the next look.
"""

import contextlib
import glob
import os
import re
import shutil
from pathlib import Path

import torch.distributed as dist

from fsdp_compat.features.checkpoints import room
from fsdp_compat.features.checkpoints.flushing import flush

STAGING = ".unfinished-save"  # a folder inside the checkpoint, for the files that will replace its own
MARKER = "UNFINISHED.txt"  # there, and not empty, while the folder holds part of a save
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*/adapter_model.*", "*_[0-9]/.metadata")
_PIECE = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(?:\.index\.json)?")


def holds_weights(folder: Path) -> bool:
    """Staged ones do not count."""
    return bool(_matching(folder, *_WEIGHT_FILES))


def leads_elsewhere(folder: Path) -> bool:
    """Is a part of the checkpoint a link or a mount? A rename would replace a linked file, and cannot cross disks."""
    found = _matching(folder, *_WEIGHT_FILES, "*_[0-9]")
    parts = {*found, *(path.parent for path in found)} - {folder}
    return any(os.path.islink(part) or os.path.ismount(part) for part in parts)


def own_staging(folder: Path) -> Path:
    """No other rank uses this name."""
    return folder / f"{STAGING}-{rank()}"


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def can_stage(folder: Path, staging: Path) -> bool:
    """Make the staging folder, if this disk can rename files and has room for a second copy of the weights."""
    for remains in _half_moved(folder):
        mark_unfinished(folder)
        shutil.rmtree(remains, ignore_errors=True)
    shutil.rmtree(staging, ignore_errors=True)
    if leads_elsewhere(folder):
        return False
    if not room.borrow(folder, room.size_of(_matching(folder, "*.safetensors", "*.bin", "*_[0-9]/*.distcp"))):
        return False
    try:
        staging.mkdir(exist_ok=True)
        (staging / "probe").touch()
        (staging / "probe").replace(staging / "renamed")
        (staging / "renamed").unlink()
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
        return False
    return True


def unfinished_mark(folder: Path) -> str | None:
    """Return the name of the entry that shows that the folder holds part of a save, if there is one."""
    if _is_marked(folder):
        return MARKER
    return next((staging.name for staging in _half_moved(folder)), None)


def mark_unfinished(folder: Path) -> None:
    if not _is_marked(folder) and _can_delete(folder):  # or the mark would stay for ever
        (folder / MARKER).write_text("A save into this folder has begun and not ended. Do not resume from it.\n")


def mark_finished(folder: Path) -> None:
    if _is_marked(folder):
        (folder / MARKER).unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Delete a checkpoint, and its mark last."""
    with contextlib.suppress(OSError):  # a full disk must still be cleared
        mark_unfinished(folder)
    for entry in [entry for entry in folder.iterdir() if entry.name != MARKER]:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    shutil.rmtree(folder)


def delete_superseded(staging: Path, folder: Path) -> None:
    """An earlier save's pieces would shadow the staged files, or mix with them."""
    for old in _superseded(staging, folder):
        old.unlink(missing_ok=True)


def move_in(staging: Path, folder: Path) -> None:
    """Move file by file, since buckets rename no folder. An index goes last. Several machines may share the work."""
    files = [Path(parent, name) for parent, _, names in os.walk(staging) for name in names]
    for file in sorted(files, key=lambda file: file.name.endswith((".index.json", ".metadata"))):
        target = folder / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            file.replace(target)
    for parent in {folder / file.parent.relative_to(staging) for file in files}:
        flush(parent)


def _superseded(staging: Path, folder: Path) -> list[Path]:
    if not staging.is_dir() or not folder.is_dir():
        return []
    fresh = [entry.name for entry in staging.iterdir()]
    if ".metadata" in fresh:
        return sorted(folder.glob(".metadata")) + sorted(folder.glob("*.distcp"))
    families = set(map(_family, fresh)) - {None}
    old = [file for file in folder.iterdir() if _family(file.name) in families]
    # A file that is whole by itself is replaced in one step.
    old = [file for file in old if file.name not in fresh or file.name != _family(file.name)]
    return old + [file for name in fresh for file in _superseded(staging / name, folder / name)]


def _is_marked(folder: Path) -> bool:
    try:
        return (folder / MARKER).stat().st_size > 0
    except (FileNotFoundError, NotADirectoryError):
        return False


def _half_moved(folder: Path) -> set[Path]:
    """The first release wrote no mark. Its `save_state` moved files in from one rank's folder, and these last."""
    last = ("random_states_*.pkl", "sampler*.bin", "scaler.pt", "scheduler*.bin")
    return {file.parent for file in _matching(folder, *(f"{STAGING}-*/{name}" for name in last))}


def _matching(folder: Path, *patterns: str) -> list[Path]:
    """Unlike `Path.glob`, this skips hidden folders, and those that vanish."""
    return [folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)]


def _can_delete(folder: Path) -> bool:
    probe = own_staging(folder).with_suffix(".probe")
    try:
        probe.touch()
        probe.unlink()
    except OSError:
        return not probe.exists()  # if nothing can be written, the mark's own error says so
    return True


def _family(name: str) -> str | None:
    """Give one name to a weights file, its numbered pieces and their index."""
    found = _PIECE.fullmatch(name)
    return found and f"{found[1]}.{found[2]}"
