"""Tells which Trainers and Accelerators save and load through accelerate's FSDP code. Imports no torch."""

from pathlib import Path
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Trainer

STATE_FILE = "trainer_state.json"  # the last file that a checkpoint gets


def trains_with_fsdp(trainer: Trainer) -> bool:
    """XLA does not count, nor a model that transformers sharded itself: both have their own ways to save."""
    return (
        bool(getattr(trainer, "is_fsdp_enabled", False))
        and trainer.accelerator.distributed_type == "FSDP"
        and not getattr(trainer, "is_distributed_loading_by_transformers", False)
    )


def holds_fsdp_state(accelerator: Accelerator) -> bool:
    """Do `save_state` and `load_state` need every rank? Without a model they only write and read each rank's files."""
    return accelerator.distributed_type == "FSDP" and bool(accelerator._models)


def is_overridden(trainer: Trainer, method: str) -> bool:
    """Has a subclass replaced the method, or anyone on Trainer itself?"""
    return getattr(getattr(trainer, method), "__module__", None) != "transformers.trainer"


def checkpoint_folder(trainer: Trainer, trial: Any) -> Path:
    """This step's checkpoint goes here."""
    return Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
