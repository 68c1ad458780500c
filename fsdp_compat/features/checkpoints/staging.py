"""Keeps what a folder already holds safe until a save into it has succeeded on every rank.

Where the disk cannot rename or has no room for two copies, or a part of the checkpoint is a link, the save is made in
place, as the libraries make it.
"""

import contextlib
import os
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
    """Yield the folder to write to: this one, or one inside it whose files replace its own at the end."""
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
    """Ask all ranks whether this is its machine's first to use the folder. Containers may have one host name."""
    places = from_every_rank((socket.gethostname(), os.path.abspath(folder)))
    return places.index(places[rank()]) == rank() or os.environ.get("LOCAL_RANK") == "0"


def flush_before_deleting(folder: Path, deletes: bool) -> None:
    """Flush the new checkpoint on every machine, if any rank is about to delete an old one. This is a collective."""
    if not on_any_rank(deletes):
        return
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
