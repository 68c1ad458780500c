"""Checks the files beside the weights before a resume changes anything. All of this is collective."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from fsdp_compat.problems import FsdpCompatError, warn_once
from fsdp_compat.toolkit.checkpoints.files import MODEL, OPTIMIZER, Place, has_per_rank_files
from fsdp_compat.toolkit.checkpoints.reading import WAY_OUT, ShardedSource, as_rank_0_sees
from fsdp_compat.toolkit.checkpoints.staging import numbered_checkpoints
from fsdp_compat.toolkit.ranks import raise_together
from fsdp_compat.toolkit.saving_trainers import STATE_FILE


def check_trainer_files(trainer: Any, folder: Path) -> None:
    args, plugin = trainer.args, trainer.accelerator.state.fsdp_plugin
    raise_together(_problem(folder / STATE_FILE))
    if not as_rank_0_sees(lambda: any(any(folder.glob(f"{stem}*")) for stem in (MODEL, OPTIMIZER, "scheduler"))):
        warn_once(f"{folder} holds only a model, so the optimizer and the learning rate schedule start afresh")
        return
    _check_optimizer(plugin, folder, 0)
    rng = folder / (f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth")
    scaler = [folder / "scaler.pt"] if (folder / "scaler.pt").exists() else []
    _check_files([folder / "scheduler.pt", *scaler], rng)


def check_accelerate_files(accelerator: Any, input_dir: Any) -> None:
    if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
        input_dir = as_rank_0_sees(lambda: [None, *numbered_checkpoints(accelerator)][-1])
    if input_dir is None:
        return  # accelerate says what is wrong
    folder = Path(os.path.expanduser(input_dir))
    if not as_rank_0_sees(folder.is_dir):
        return
    for index in range(len(accelerator._optimizers)):
        _check_optimizer(accelerator.state.fsdp_plugin, folder, index)
    files = [folder / f"scheduler{f'_{at}' if at else ''}.bin" for at in range(len(accelerator._schedulers))]
    files += [folder / "scaler.pt"] * (accelerator.scaler is not None)
    _check_files(files, folder / f"random_states_{accelerator.process_index}.pkl")


def _check_optimizer(plugin: Any, folder: Path, index: int) -> None:
    if has_per_rank_files(plugin):
        return  # their names vary with accelerate's version
    place = Place.of(plugin, folder, OPTIMIZER, index)
    path = as_rank_0_sees(lambda: next((path for path in place.paths if path.exists()), None))
    if path is None:
        raise FsdpCompatError(
            f"The checkpoint has no optimizer: {place.paths[0]} is missing. {WAY_OUT} To go on with these weights and "
            "a new optimizer, load them with from_pretrained or accelerate's load_fsdp_model, and do not resume."
        )
    if path == place.sharded_folder:
        ShardedSource.check(path)
    elif problem := as_rank_0_sees(lambda: _problem(path)):
        raise FsdpCompatError(problem)


def _check_files(required: list[Path], rng: Path) -> None:
    """A rank that is new to the run has no random state to restore."""
    present = [rng] if rng.exists() else []
    raise_together(next(filter(None, map(_problem, required + present)), None))
    if not present:
        warn_once(f"{rng} is missing, so this rank's dropout and sampling will not repeat those of the saved run")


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
