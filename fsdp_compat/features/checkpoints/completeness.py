"""Checks the files beside the weights before a resume changes anything. All of this is collective."""

import functools
import json
import zipfile
from collections.abc import Callable
from pathlib import Path

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Accelerator, FsdpPlugin, Trainer
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.features.checkpoints.files import OPTIMIZER, Place, has_per_rank_files
from fsdp_compat.features.checkpoints.folders import unfinished_mark
from fsdp_compat.features.checkpoints.reading import WAY_OUT, ShardedSource, as_rank_0_sees, first_existing
from fsdp_compat.features.checkpoints.trainers import STATE_FILE, is_overridden
from fsdp_compat.ranks.agreement import failing_together, on_any_rank, raise_together


def newest_whole(
    newest_first: Callable[[], list[Path]], is_whole: Callable[[Path], bool], on_every_disk: bool = False
) -> str | None:
    """Pick the checkpoint to resume from. If none is whole it is the newest, which the check then refuses.

    Pass `on_every_disk` if each machine ends its own copy.
    """
    found = as_rank_0_sees(newest_first)
    for folder in found:
        if as_rank_0_sees(functools.partial(is_whole, folder)):
            with failing_together(f"looking at {folder} failed"):
                is_short = on_every_disk and not is_whole(folder)
            if not on_any_rank(is_short):
                if folder != found[0]:
                    warn_once(f"the save into {found[0]} never finished. Resuming from {folder}.")
                return str(folder)
    return str(found[0]) if found else None


def holds_optimizer(folder: Path) -> bool:
    """Does this rank see one, in any of the libraries' formats?"""
    return any(any(folder.glob(OPTIMIZER + ending)) for ending in (".pt", ".bin", "_[0-9]*", "_rank*"))


def check_trainer_files(trainer: Trainer, folder: Path) -> None:
    """A subclass that has its own loader for a part has its own files for it, too."""
    args, plugin = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    _require([folder / STATE_FILE])
    if is_overridden(trainer, "_load_optimizer_and_scheduler"):
        return
    if not on_any_rank(holds_optimizer(folder) or (folder / "scheduler.pt").exists()):
        warn_once(f"{folder} holds only a model, so the optimizer and the learning rate schedule start afresh")
        return
    if not is_overridden(trainer, "_save_optimizer_and_scheduler"):  # it may leave the optimizer out on purpose
        if plugin is not None or not first_existing([folder / "optimizer.pt"]):  # Trainer reads that without a plugin
            _check_optimizer(plugin, folder, 0)
        afresh = " To start the optimizer and the schedule afresh, delete the optimizer's files too."
        _require([folder / "scheduler.pt", *folder.glob("scaler.pt")], afresh)
    if not is_overridden(trainer, "_load_rng_state"):
        suffix = f"_{args.process_index}" if args.world_size > 1 else ""
        _check_random_state(folder / f"rng_state{suffix}.pth")


def check_accelerate_files(accelerator: Accelerator, folder: Path) -> None:
    if not as_rank_0_sees(folder.is_dir):
        return  # accelerate says what is wrong
    mark = unfinished_mark(folder)
    unfinished = f"The save into {folder} never finished, as its {mark} says, so it may mix two checkpoints."
    raise_together(f"{unfinished} {WAY_OUT}" if mark else None)
    for index in range(len(accelerator._optimizers)):
        _check_optimizer(accelerator.state.fsdp_plugin, folder, index)
    files = [folder / f"scheduler{f'_{at}' if at else ''}.bin" for at in range(len(accelerator._schedulers))]
    _require(files + [folder / "scaler.pt"] * (accelerator.scaler is not None))
    _check_random_state(folder / f"random_states_{accelerator.process_index}.pkl")


def _check_optimizer(plugin: FsdpPlugin | None, folder: Path, index: int) -> None:
    if plugin is not None and has_per_rank_files(plugin):
        return  # their names vary with accelerate's version
    place = Place.of(plugin, folder, OPTIMIZER, index) if plugin else Place(folder, OPTIMIZER, index, sharded=False)
    found = first_existing(place.paths)
    if found is None:
        raise place.missing(
            "optimizer",
            " To go on with these weights and a new optimizer, load them with from_pretrained or accelerate's "
            "load_fsdp_model. Trainer also resumes without one if scheduler.pt is deleted too.",
        )
    path, is_folder = found
    if is_folder:
        ShardedSource.check(path)
    elif problem := as_rank_0_sees(lambda: _problem(path)):
        raise FsdpCompatError(problem)


def _require(files: list[Path], advice: str = "") -> None:
    kind = FsdpCompatError if all(file.is_file() for file in files) else FileNotFoundError
    problem = next(filter(None, map(_problem, files)), None)
    raise_together(problem and problem + advice, kind=kind)


def _check_random_state(file: Path) -> None:
    """A rank that is new to the run has no random state to restore."""
    _require([file] if file.exists() else [])
    if not file.exists():
        warn_once(f"{file} is missing, so this rank's dropout and sampling will not repeat those of the saved run")


def _problem(file: Path) -> str | None:
    if not file.is_file():
        return f"{file} is missing. {WAY_OUT}"
    if file.suffix == ".json":
        try:
            json.loads(file.read_text(encoding="utf-8"))
        except ValueError:
            return f"{file} is truncated or damaged. {WAY_OUT}"
    elif not zipfile.is_zipfile(file):  # torch.save's archive ends with its index
        return f"{file} is truncated or damaged. {WAY_OUT}"
    return None
