"""Keeps what a folder already holds safe until a save into it has succeeded on every rank."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_compat.toolkit.ranks import failing_together, from_every_rank

STAGING = ".unfinished-save"
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*/adapter_model.*", "*_[0-9]/.metadata")


def holds_weights(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _WEIGHT_FILES)


@contextlib.contextmanager
def staged_alone(folder: Path) -> Iterator[Path]:
    """The folder to write to: this one, or one inside it whose files replace its own at the end."""
    if not holds_weights(folder):
        yield folder
        return
    staging = folder / f"{STAGING}-{_rank()}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        if (folder / "README.md").is_file():  # peft updates the model card that it finds
            shutil.copy(folder / "README.md", staging)
        yield staging
        _move_into(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def staged_together(folder: Path, group: Any = None) -> Iterator[Path]:
    """As `staged_alone`, for a save in which every rank takes part. The block must end alike on all of them."""
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    if not any(from_every_rank(holds_weights(folder), group)):
        yield folder
        return
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    with failing_together(f"moving the new files into {folder} failed", group):
        # One rank wins the rename on each file system, whether or not the machines share it.
        claimed = folder / f"{STAGING}-{_rank()}"
        shutil.rmtree(claimed, ignore_errors=True)
        try:
            staging.rename(claimed)
        except FileNotFoundError:
            return
        _move_into(claimed, folder)
        shutil.rmtree(claimed, ignore_errors=True)


@contextlib.contextmanager
def set_aside(folder: Path, marker: str) -> Iterator[None]:
    """For a save whose folder cannot be chosen: a finished checkpoint there waits under another name meanwhile."""
    earlier = folder.with_name(f".earlier-{folder.name}")
    moved = False
    with failing_together(f"making way for {folder} failed"):
        if _rank() == 0 and (folder / marker).exists():
            shutil.rmtree(earlier, ignore_errors=True)
            folder.rename(earlier)
            moved = True
    try:
        yield
    except BaseException:
        if moved:
            shutil.rmtree(folder, ignore_errors=True)
            earlier.rename(folder)
        raise
    if moved:
        families = {_family(entry.name) for entry in folder.iterdir()} - {None}
        for entry in earlier.iterdir():  # the user's own files stay
            if not (folder / entry.name).exists() and _family(entry.name) not in families:
                entry.rename(folder / entry.name)
        shutil.rmtree(earlier, ignore_errors=True)


def numbered_checkpoints(accelerator: Any) -> list[Path]:
    """The folders of accelerate's automatic naming, oldest first."""
    folders = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    numbers = {folder: re.fullmatch(r"checkpoint_(\d+)", folder.name) for folder in folders}
    return [folder for _, folder in sorted((int(found[1]), folder) for folder, found in numbers.items() if found)]


@contextlib.contextmanager
def numbered_save(accelerator: Any, output_dir: Any) -> Iterator[Path]:
    """The folder for `save_state`. With automatic naming, old checkpoints go only after the new one is whole."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        yield Path(output_dir)
        return
    folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    earlier = from_every_rank(numbered_checkpoints(accelerator) if _rank() == 0 else None)[0]
    surplus = [] if project.total_limit is None else earlier[: max(len(earlier) + 1 - project.total_limit, 0)]
    if folder in earlier and folder not in surplus:
        raise ValueError(f"{folder} already exists. Set accelerator.project_configuration.iteration past it.")
    try:
        yield folder
    except BaseException:
        if _rank() == 0 and folder not in earlier:  # or load_state would take it for the latest
            shutil.rmtree(folder, ignore_errors=True)
        raise
    with failing_together("deleting old checkpoints failed"):
        for old in surplus if _rank() == 0 else ():
            if old != folder:
                shutil.rmtree(old)


def _move_into(source: Path, folder: Path) -> None:
    entries = sorted(source.iterdir())
    fresh = {entry.name for entry in entries}
    families = {_family(name) for name in fresh} - {None}
    stale = [old for old in folder.iterdir() if old.name not in fresh and _family(old.name) in families]
    for entry in entries:
        target = folder / entry.name
        if entry.is_dir() and target.is_dir():
            if not (entry / ".metadata").exists():
                _move_into(entry, target)
                continue
            target.rename(source / f"{entry.name}.replaced")  # shard files of two saves must not mix
        os.replace(entry, target)
    for old in stale:
        old.unlink(missing_ok=True)


def _family(name: str) -> str | None:
    """One name for a weights file, its numbered pieces and their index: an earlier save's would shadow the new ones."""
    found = re.fullmatch(r"(.+?)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(?:\.index\.json)?", name)
    return found and f"{found[1]}.{found[2]}"


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0
