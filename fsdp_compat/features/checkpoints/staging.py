"""Keeps what a folder already holds safe until a save into it has succeeded on every rank.

Where the disk cannot rename or has no room for two copies, the save is made in place, as the libraries make it.
"""

import contextlib
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsdp_compat.features.checkpoints import folders, room
from fsdp_compat.features.checkpoints.flushing import flush, flush_folder
from fsdp_compat.features.checkpoints.folders import rank
from fsdp_compat.ranks.agreement import failing_together, from_every_rank, on_any_rank


@contextlib.contextmanager
def staged_alone(folder: Path) -> Iterator[Path]:
    """The folder to write to: this one, or one inside it whose files replace its own at the end."""
    staging = folders.own_staging(folder)
    if not (folders.holds_weights(folder) and folders.can_stage(folder, staging)):
        yield folder
        return
    try:
        if (folder / "README.md").is_file():  # peft updates the model card that it finds
            shutil.copyfile(folder / "README.md", staging / "README.md")
        yield staging
        flush_folder(staging)
        folders.delete_superseded(staging, folder)
        folders.move_in(staging, folder)
    except Exception as error:
        room.notice(error, folder)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def leads_machine(folder: Path) -> bool:
    """Is this the first rank of its machine to use the folder? Containers may have one host name. A collective."""
    places = from_every_rank((socket.gethostname(), os.path.abspath(folder)))
    return places.index(places[rank()]) == rank() or os.environ.get("LOCAL_RANK") == "0"


def flush_everywhere(folder: Path) -> None:
    """Once every rank has written its part. A collective."""
    leads = leads_machine(folder)
    with failing_together(f"saving to {folder} failed"):
        if leads:
            flush_folder(folder)


class JointSave:
    """A save in which every rank takes part, as a context manager. Write to `target`. Each method is a collective."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._staging = folder, folder / folders.STAGING
        with self._together():
            os.makedirs(folder, exist_ok=True)
        self._keeps = leads_machine(folder)  # machines may or may not share the disk
        self.target = self._staging if self._stages() else folder

    def __enter__(self) -> "JointSave":
        if self.target == self.folder:
            self._by_keepers(folders.mark_unfinished, self.folder)
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error is None:
            self.publish()
            # Rank 0's disk is the last to say so, since a resume picks the checkpoint by that one.
            self._by_keepers(folders.mark_finished if rank() else lambda _: None, self.folder)
            self._by_keepers(self._finish)  # with a wait, or a late machine could clear away the next save's files
        elif self._keeps:
            room.notice(error, self.folder)
            shutil.rmtree(self._staging, ignore_errors=True)

    def publish(self) -> None:
        """Move in what has been staged so far. The folder counts as unfinished from here to the end of the save."""
        if self.target != self.folder:
            self._by_keepers(lambda: None)  # every rank has written its files
            self._by_keepers(flush_folder, self._staging)
            self._by_keepers(self._make_way)
            self._by_keepers(folders.move_in, self._staging, self.folder)

    def _finish(self) -> None:
        folders.mark_finished(self.folder)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _make_way(self) -> None:
        folders.mark_unfinished(self.folder)
        flush(self.folder / folders.MARKER)
        flush(self.folder)
        folders.delete_superseded(self._staging, self.folder)

    def _stages(self) -> bool:
        overwrites, able = False, True
        with self._together():
            if self._keeps and (overwrites := folders.holds_weights(self.folder)):
                shutil.rmtree(self._staging, ignore_errors=True)  # a killed save's
                probe = folders.own_staging(self.folder)
                able = folders.can_stage(self.folder, probe)
                shutil.rmtree(probe, ignore_errors=True)
        answers = from_every_rank((overwrites, able))
        return any(answer[0] for answer in answers) and all(answer[1] for answer in answers)

    def _by_keepers(self, step: Callable[..., None], *args: Any) -> None:
        with self._together():
            if self._keeps:
                step(*args)

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return failing_together(f"saving to {self.folder} failed")


def numbered_checkpoints(accelerator: Any) -> list[Path]:
    """The folders of accelerate's automatic naming, oldest first."""
    found = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    numbers = {folder: re.fullmatch(r"checkpoint_(\d+)", folder.name) for folder in found}
    return [folder for _, folder in sorted((int(match[1]), folder) for folder, match in numbers.items() if match)]


def is_whole(folder: Path) -> bool:
    """For a folder of `save_state`. One that was made, and got no further, holds no weights."""
    marks = folders.MARKER, folders.STAGING
    return not folders.is_unfinished(folder) and any(not entry.name.startswith(marks) for entry in folder.iterdir())


@contextlib.contextmanager
def numbered_save(accelerator: Any, output_dir: Any) -> Iterator[Path]:
    """The folder for `save_state`. With automatic naming, old checkpoints go only after the new one is whole."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        yield Path(output_dir)
        return
    folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    earlier: list[Path] = []
    surplus: list[Path] = []
    with failing_together(f"making way for {folder} failed"):
        if rank() == 0:
            earlier = sorted(numbered_checkpoints(accelerator), key=is_whole)  # the remains of killed saves go first
            surplus = [] if project.total_limit is None else earlier[: max(len(earlier) + 1 - project.total_limit, 0)]
            if folder in earlier and folder not in surplus and is_whole(folder):
                raise ValueError(f"{folder} already exists. Set accelerator.project_configuration.iteration past it.")
            if surplus and not room.borrow(folder.parent, room.size_of(earlier[-1].rglob("*"))):
                _discard(surplus, folder)
                surplus = []
    try:
        yield folder
        if on_any_rank(bool(surplus)):
            flush_everywhere(folder)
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
