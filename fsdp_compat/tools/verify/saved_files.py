"""Sketches the tensors in the files that a run has written, and pairs the files of two runs."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.fsdp.weights.parts import Part
from fsdp_compat.tools.inspection.faults import Fault, Flaw, reading
from fsdp_compat.tools.inspection.formats import contents_of
from fsdp_compat.tools.inspection.stored import StoredTensor
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.records import Measures, Point, Record
from fsdp_compat.tools.verify.sketches import Sketch, joined, sketch

WEIGHTS, OPTIMIZER = 10**9, 10**9 + 1  # in place of a step
_OF_A_MODEL = re.compile(r"(pytorch_|adapter_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
# A checkpoint of Trainer's or accelerate's has another format under FSDP, so it is tested by resuming.
_MARKS_A_CHECKPOINT = {"rng_state_0.pth", "random_states_0.pkl"}
_OF_A_CHECKPOINT = re.compile(
    r"((pytorch_|adapter_)?model(_fsdp)?|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)"
    r"(_\d+|_rank\d+|-\d+-of-\d+)*(\.\w+)?"
)

Tensors = dict[tuple[int, str], Sketch]


@dataclass
class Saved:
    files: dict[str, Tensors] = field(default_factory=dict)  # oldest first. A model's files go by their folder's name
    of_one_rank: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # those of Trainer and accelerate
    unreadable: dict[str, str] = field(default_factory=dict)  # of a kind that the reader does not know
    damaged: dict[str, str] = field(default_factory=dict)

    def measures(self, like: "Saved") -> Measures:
        """Each file takes the name of its partner in the other run, since a folder may be named after the time."""
        partners = {name: name for name in like.files if name in self.files}
        for name in (name for name in like.files if name not in partners):
            free = [own for own in self.files if own not in partners.values() and own not in like.files]
            likeness = {own: len(_keys(self.files[own]) & _keys(like.files[name])) for own in free}
            if free:
                partners[name] = max(free, key=lambda own: (likeness[own], Path(own).name == Path(name).name))
        return {
            Point(step, "saved", f"{name}: {key}"): one
            for name, own in partners.items()
            for (step, key), one in self.files[own].items()
        }


def _keys(tensors: Tensors) -> set[str]:
    return {plain_name(key) for _, key in tensors}


def identity(path: Any) -> tuple[int, int]:
    """It stays when the file is renamed, and is the same inside and outside the seal."""
    return os.stat(path).st_size, os.stat(path).st_mtime_ns


def read(plan: Plan, record: Record, ranks: int) -> Saved:
    saved, written = Saved(), []
    for folder, folders, names in os.walk(plan.files):
        own = [Path(folder, name) for name in names if plan.has_written(Path(folder, name))]
        if _MARKS_A_CHECKPOINT.intersection(path.name for path in own):
            saved.checkpoints.append(_shown(Path(folder), plan))
            folders[:] = [name for name in folders if not _OF_A_CHECKPOINT.fullmatch(name)]
            own = [path for path in own if not _OF_A_CHECKPOINT.fullmatch(path.name)]
        written += own
    calls = [dict(record.of_ranks("saves", call)) for call in record.merged("saves")]
    of_one_rank = {mark for files in calls if len(files) == ranks for mark in files.values()}
    twins = record.merged("twins")
    for path in sorted(written, key=lambda path: (path.stat().st_mtime_ns, path)):
        if not _holds_tensors(readable := twins.get(identity(path), path)):
            continue
        name = _shown(path.parent if path.name == ".metadata" or _OF_A_MODEL.fullmatch(path.name) else path, plan)
        if identity(path) in of_one_rank:
            saved.of_one_rank.append(name)
            continue
        try:
            if tensors := dict(_sketches(readable)):
                saved.files.setdefault(name, {}).update(tensors)
        except Fault as fault:
            (saved.unreadable if fault.kind is Flaw.UNKNOWN else saved.damaged)[name] = fault.detail
    return saved


def _shown(path: Path, plan: Plan) -> str:
    real = Path("/", path.relative_to(plan.files))
    return str(real.relative_to(plan.directory) if real.is_relative_to(plan.directory) else real)


def _holds_tensors(path: Path) -> bool:
    if path.suffix == ".safetensors" or path.name == ".metadata":
        return True
    if path.suffix == ".distcp" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def _sketches(path: Path) -> Iterator[tuple[tuple[int, str], Sketch]]:
    """Of a tensor that the file holds only one rank's part of, that part."""
    contents = contents_of(path.parent if path.name == ".metadata" else path)
    optimizers = {key[: key.index("param_groups")] for key in contents if "param_groups" in key}
    for key, stored in contents.items():
        if isinstance(stored, StoredTensor) and stored.dtype.is_floating_point and stored.numel and stored.pieces:
            with reading(path.name), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's advice is for a job that loads the file
                tensor = stored.pieces[0].read() if stored.boxes is None else stored.read()
            step = OPTIMIZER if any(key[: len(start)] == start for start in optimizers) else WEIGHTS
            yield (step, ".".join(key)), joined([sketch(Part(tensor))])
