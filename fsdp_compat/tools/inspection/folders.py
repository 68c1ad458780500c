"""Finds the saves in a folder, and the checkpoints in a run's folder."""

import collections
import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from fsdp_compat.features.checkpoints.trainer_folders import EARLIER
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Refusal, Role
from fsdp_compat.tools.inspection.formats import Contents, contents_of, contents_of_ranks
from fsdp_compat.tools.inspection.stored import StoredTensor

_ROLES = {
    Role.MODEL: r"(model|(diffusion_)?pytorch_model)\.(safetensors|bin)(\.index\.json)?",
    Role.ADAPTER: r"adapter_model\.(safetensors|bin)",
    Role.STATE: r"pytorch_model_fsdp(_0)?(_rank[*\d]+)?(\.bin)?",
    Role.OPTIMIZER: r"optimizer(_\d+)*(_rank[*\d]+)?(\.bin|\.pt)?",
    Role.PROGRESS: r"(scheduler|scaler|rng_state|sampler|dl_state_dict|training_args)(_\d+)?\.(bin|pth?)"
    r"|(random_states|custom_checkpoint)_\d+\.pkl",
}
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".safetensors.index.json", ".bin.index.json")
_RANK = re.compile(r"(?:rank|shard|proc)[-_]?(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(\d+)(?=\D*$)")
_PIECE = re.compile(r"(.+)-\d+-of-(\d+)(\.safetensors|\.bin)")


@dataclass(frozen=True)
class Save:
    """What one call wrote: a file, an index and its files, a distributed checkpoint, or a file for each rank."""

    name: str  # with a star for the rank
    files: tuple[Path, ...]

    @property
    def role(self) -> Role:
        return next((role for role, names in _ROLES.items() if re.fullmatch(names, self.name)), Role.OWN)

    @property
    def is_sharded(self) -> bool:
        return len(self.files) > 1 or self.files[0].is_dir()

    @property
    def lacks_index(self) -> bool:
        return self.name.endswith(".index.json") and self.files[0].name != self.name

    def contents(self) -> Contents:
        if not self.lacks_index:
            return contents_of_ranks(list(self.files)) if len(self.files) > 1 else contents_of(self.files[0])
        if {int(match[2]) for file in self.files if (match := _PIECE.fullmatch(file.name))} != {len(self.files)}:
            raise Fault(Flaw.MISSING_FILE, "the index is not there, and the numbered files are no whole set")
        return {key: value for file in self.files for key, value in contents_of(file).items()}


def is_distributed(folder: Path) -> bool:
    return any(folder.glob("*.metadata")) or any(folder.glob("*.distcp"))


def save_at(path: Path) -> Save:
    """The save that a file or a distributed checkpoint is. A numbered file of a model stands for all of them."""
    if piece := _PIECE.fullmatch(path.name):
        return next(save for save in saves_in(path.parent) if save.name == f"{piece[1]}{piece[3]}.index.json")
    return Save(path.name, (path,))


def saves_in(folder: Path) -> list[Save]:
    """In the order in which from_pretrained prefers them."""
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    saves = [Save(path.name, (path,)) for path in inner if _is_part(path)]
    files = [
        file for place in (folder, *(path for path in inner if _RANK.search(path.name))) for file in place.iterdir()
    ]
    pieces: dict[str, list[Path]] = collections.defaultdict(list)
    ranks: dict[str, dict[int, Path]] = collections.defaultdict(dict)
    for file in sorted(filter(_holds_tensors, files)):
        name = file.relative_to(folder).as_posix()
        if piece := _PIECE.fullmatch(name):
            pieces[f"{piece[1]}{piece[3]}.index.json"].append(file)
        elif rank := _RANK.search(name) or (_is_a_share(file) and _LAST_NUMBER.search(name)):
            ranks[f"{name[: rank.start(1)]}*{name[rank.end(1) :]}"][int(rank[1])] = file
        else:
            saves.append(Save(name, (file,)))
    saves += [Save(index, tuple(group)) for index, group in pieces.items() if not (folder / index).exists()]
    for name, group in ranks.items():
        if 0 in group and len(group) > 1:
            saves.append(Save(name, tuple(file for _, file in sorted(group.items()))))
        else:  # the number may be LoRA's rank
            saves += [Save(file.relative_to(folder).as_posix(), (file,)) for file in group.values()]
    return sorted(saves, key=lambda save: (save.role.value, ".safetensors" not in save.name, save.name))


def places_in(path: Path) -> tuple[bool, list[Path]]:
    """Whether the path is a save or has some of its own, and the checkpoints in it. Raises a Refusal if neither."""
    if not path.is_dir() and not path.is_file():
        raise Refusal(f"there is no file or folder {path}")
    if path.is_file() or is_distributed(path):
        return True, []
    saves, numbered = saves_in(path), _checkpoints_in(path)
    if not saves and not numbered and not is_named_by_trainer(path) and not (path / "config.json").exists():
        raise Refusal(f"{path} holds no saved tensors and no numbered checkpoints")
    return not numbered or any(save.role is not Role.PROGRESS for save in saves), numbered


def _checkpoints_in(run: Path) -> list[Path]:
    """The numbered folders of Trainer, accelerate or a script, newest first."""
    found = []
    for path in (*run.iterdir(), *run.glob("checkpoints/*")):
        step = re.search(r"\d+$", path.name)
        if not step or not path.is_dir() or _RANK.search(path.name) or _is_part(path):
            continue
        if is_named_by_trainer(path) or is_distributed(path) or saves_in(path):
            found.append((int(step[0]), not path.name.startswith(EARLIER), path))
    return [path for *_, path in sorted(found, reverse=True)]


def is_named_by_trainer(folder: Path) -> bool:
    return bool(re.fullmatch(rf"({EARLIER})?checkpoint-\d+", folder.name))


def _is_part(folder: Path) -> bool:
    """Is this a distributed checkpoint of the model or the optimizer, and not of one step of a run?"""
    if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", folder.name):
        return True
    return is_distributed(folder) and not folder.name[-1].isdigit()


def _holds_tensors(file: Path) -> bool:
    if not file.is_file() or file.name.startswith("."):
        return False
    if file.name.endswith(_SUFFIXES) or Save(file.name, ()).role is not Role.OWN:
        return True
    if file.suffix != ".bin":
        return False
    with file.open("rb") as stream:  # other programs use this suffix too
        return b"PK".startswith(stream.read(2))


def _is_a_share(file: Path) -> bool:
    """Does a file with a name of the script's own say that it holds only a part of some tensor?"""
    if Save(file.name, ()).role in (Role.OWN, Role.OPTIMIZER):
        with contextlib.suppress(Fault):  # it is reported when the file is examined
            return any(isinstance(value, StoredTensor) and value.boxes is None for value in contents_of(file).values())
    return False
