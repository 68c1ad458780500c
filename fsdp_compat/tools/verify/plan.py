"""What the command tells the ranks of one run."""

import enum
from dataclasses import dataclass
from pathlib import Path


class Seal(str, enum.Enum):
    """What keeps a run from changing real files."""

    OVERLAY = "namespaces"
    LANDLOCK = "Landlock"
    NONE = "none"


@dataclass(frozen=True)
class Plan:
    words: list[str]  # the script, or -m and a module, with its arguments
    steps: int
    shrink: bool
    directory: str  # the one to run it in
    folder: str = ""  # for all that the run records and writes
    seal: str = Seal.NONE
    allows_network: bool = False
    in_float32: bool = False  # whatever precision the script asks for
    follows: str = ""  # the folder of the sharded run whose random numbers this one takes
    is_sharded: bool = True
    keeps_wrappers: bool = False  # where the unsharded model cannot do without those that the script made
    perturbed: int = 0  # the seed of the perturbation, if there is one
    stops_after: int = 0  # a step, for a run that is not to reach the script's end
    saves: bool = False  # a checkpoint, before the last step
    resumes: str = ""  # the folder of the run whose checkpoint this one starts from

    @property
    def checkpoint(self) -> Path:
        return Path(self.resumes or self.folder, "checkpoint")

    @property
    def start_mark(self) -> Path:
        return Path(self.folder, "started")

    def has_written(self, path: Path) -> bool:
        """Is it a file that this run has written, rather than a link, or one that was there before?"""
        is_file = path.is_file() and not path.is_symlink()
        return is_file and path.stat().st_mtime_ns >= self.start_mark.stat().st_mtime_ns

    @property
    def files(self) -> Path:
        """Stands for the root of the file system, and holds what the run has written."""
        return Path(self.folder, "files")
