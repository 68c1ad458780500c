"""Tells which Trainers and Accelerators save and load through accelerate's FSDP code. Imports no torch."""

from pathlib import Path
from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Accelerator, Trainer
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp.distributed_config import shards_without_accelerate

STATE_FILE = "trainer_state.json"  # the last file that a checkpoint gets


def trains_with_fsdp(trainer: Trainer) -> bool:
    """XLA does not count, nor a model that transformers sharded itself: both have their own ways to save."""
    return (
        bool(getattr(trainer, "is_fsdp_enabled", False))
        and trainer.accelerator.distributed_type == "FSDP"
        and not getattr(trainer, "is_distributed_loading_by_transformers", False)
    )


def saves_shards(trainer: Trainer) -> bool:
    """Does every rank take part in this Trainer's checkpoints, whoever has sharded the model?"""
    return trains_with_fsdp(trainer) or shards_without_accelerate(trainer)


def must_gather_loaded(trainer: Trainer, is_checkpoint: bool) -> bool:
    """Is this a `save_model`, of a model that `from_pretrained` has sharded, that cannot be left to transformers?

    In a checkpoint, a failure must reach every rank. Older releases start the gather on rank 0 alone.
    """
    if not shards_without_accelerate(trainer):
        return False
    if versions.matches(transformers=Range("5.18.0")):
        return is_checkpoint and not is_overridden(trainer, "_save")  # each rank's override may write its own shards
    return is_checkpoint or not hasattr(trainer.model, "peft_config")  # there, an adapter is whole on every rank


def holds_fsdp_state(accelerator: Accelerator) -> bool:
    """Do `save_state` and `load_state` need every rank? Without a model they only write and read each rank's files."""
    return accelerator.distributed_type == "FSDP" and bool(accelerator._models)


def is_overridden(trainer: Trainer, method: str) -> bool:
    """Has a subclass replaced the method, or anyone on Trainer itself?"""
    return getattr(getattr(trainer, method), "__module__", None) != "transformers.trainer"


def checkpoint_folder(trainer: Trainer, trial: Any) -> Path:
    """This step's checkpoint goes here."""
    return Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
