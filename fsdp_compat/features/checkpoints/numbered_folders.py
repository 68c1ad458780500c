"""The `checkpoint_N` folders of accelerate's automatic naming."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_compat.engine.library_types import Accelerator
from fsdp_compat.features.checkpoints import folders, room
from fsdp_compat.features.checkpoints.folders import rank
from fsdp_compat.features.checkpoints.staging import flush_before_deleting
from fsdp_compat.ranks.agreement import failing_together


def is_whole(folder: Path) -> bool:
    """A folder that was made, and got no further, is not whole although it has no mark."""
    marks = folders.MARKER, folders.STAGING
    return not folders.unfinished_mark(folder) and any(not entry.name.startswith(marks) for entry in folder.iterdir())


def newest_first(project_dir: Any) -> list[Path]:
    """accelerate goes by the first number in a folder's name, so one that the script has renamed counts too."""
    found = filter(Path.is_dir, Path(project_dir, "checkpoints").glob("*"))
    matches = {folder: re.search(r"\d+", folder.name) for folder in found}
    numbers = {folder: int(match[0]) for folder, match in matches.items() if match}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


@contextlib.contextmanager
def next_folder(accelerator: Accelerator) -> Iterator[Path]:
    """Yield the folder for `save_state`. Old checkpoints go only after it is whole. This is a collective."""
    project = accelerator.project_configuration
    folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    earlier: list[Path] = []
    surplus: list[Path] = []
    with failing_together(f"making way for {folder} failed"):
        if rank() == 0:
            earlier = newest_first(accelerator.project_dir)[::-1]
            earlier.sort(key=is_whole)  # the remains of killed saves go first, and then the oldest
            surplus = [] if project.total_limit is None else earlier[: max(len(earlier) + 1 - project.total_limit, 0)]
            if folder in earlier and folder not in surplus and is_whole(folder):
                raise ValueError(f"{folder} already exists. Set accelerator.project_configuration.iteration past it.")
            if surplus and not room.borrow(folder.parent, room.size_of(earlier[-1].rglob("*"))):
                _discard(surplus, folder)
                surplus = []
    try:
        yield folder
        flush_before_deleting(folder, bool(surplus))
    except BaseException:
        if rank() == 0 and folder not in earlier and folder.exists():  # or stock would take it for the latest
            with contextlib.suppress(OSError):  # the save's own error says more
                folders.discard(folder)
        raise
    with failing_together("deleting old checkpoints failed"):
        _discard(surplus, folder)


def _discard(checkpoints: list[Path], but: Path) -> None:
    for checkpoint in checkpoints:
        if checkpoint != but and checkpoint.exists():
            folders.discard(checkpoint)
