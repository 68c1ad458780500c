"""Trainer's checkpoints of a model that `from_pretrained` has sharded, through `DistributedConfig`."""

import contextlib
from pathlib import Path
from typing import Any

from fsdp_compat.engine.library_types import Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.distributed_config import shards_without_accelerate

TRAINER = "transformers.trainer"
THREAD = "https://github.com/huggingface/transformers/issues/48210"


def load_from_checkpoint(original: Original, trainer: Trainer, resume_from_checkpoint: Any, model: Any = None) -> Any:
    if not _load_weights(trainer, resume_from_checkpoint, trainer.model if model is None else model):
        original(trainer, resume_from_checkpoint, model)


def load_best_model(original: Original, trainer: Trainer) -> None:
    if not _load_weights(trainer, trainer.state.best_model_checkpoint, trainer.model):
        original(trainer)


def _load_weights(trainer: Trainer, folder: Any, model: Any) -> bool:
    if not shards_without_accelerate(trainer):
        return False
    from fsdp_compat.features.checkpoints.loaded_sharded import load_weights

    if is_loaded := load_weights(model, Path(folder)):
        note(WEIGHTS.id, "each rank loads its part of the checkpoint's weights")
    return is_loaded


WEIGHTS = Patch(
    id="loaded-sharded-weights",
    fixes="load_best_model_at_end and resuming load the weights of a model that DistributedConfig has sharded",
    symptom="With DistributedConfig, load_best_model_at_end fails with: got mixed torch.Tensor and DTensor",
    needs=("loaded-sharded-trainer", "trainer-save-model"),  # on older releases, to train and save at all
    cause="""
        Trainer loads a checkpoint into a model that `from_pretrained` has sharded as it would into a plain one, and
        copying whole tensors into DTensors raises. It also passes over weights that the file holds under other keys,
        such as a mixture's experts. Here rank 0 reads and converts the file, and each rank fills its own shards.
        Delete this patch when Trainer loads such a model as `from_pretrained` does.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"transformers": Range("5.15.0")},
    upstream=THREAD,
    collective="one broadcast for each tensor, and an exchange of errors, in each load",
    targets=(
        Wrap(TRAINER, "Trainer._load_from_checkpoint", load_from_checkpoint),
        Wrap(TRAINER, "Trainer._load_best_model", load_best_model),
    ),
)


# Trainer's constructor raises midway unless `save_only_model` is set, so it is set from the making of the accelerator
# until the callbacks are first called. This has a stack for each Trainer that is being made.
_being_made: list[contextlib.ExitStack] = []
_REFUSES = {"transformers": Range("5.18.0")}


def make_trainer(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    _being_made.append(contextlib.ExitStack())
    try:
        original(trainer, *args, **kwargs)
    finally:
        _being_made.pop().close()


def make_accelerator(original: Original, trainer: Trainer) -> None:
    original(trainer)
    if _being_made and shards_without_accelerate(trainer):
        _being_made[-1].enter_context(overriding(trainer.args, {"save_only_model": True}))


def on_init_end(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _being_made:
        _being_made[-1].close()
    return original(*args, **kwargs)


def save_optimizer(original: Original, trainer: Trainer, output_dir: Any) -> None:
    if not shards_without_accelerate(trainer):
        return original(trainer, output_dir)
    from fsdp_compat.features.checkpoints import loaded_sharded

    note(RESUME.id, "checkpoints hold the whole optimizer")
    return loaded_sharded.save_optimizer(trainer, Path(output_dir))


def load_optimizer(original: Original, trainer: Trainer, checkpoint: Any) -> None:
    if checkpoint is None or not shards_without_accelerate(trainer):
        return original(trainer, checkpoint)
    from fsdp_compat.features.checkpoints import loaded_sharded

    if not loaded_sharded.load_optimizer(trainer, Path(checkpoint)):
        return original(trainer, checkpoint)
    return note(RESUME.id, "each rank loads its part of the checkpoint's optimizer")


RESUME = Patch(
    id="loaded-sharded-resume",
    fixes="Trainer saves and resumes the optimizer of a model that DistributedConfig has sharded, in any layout",
    symptom="ValueError: Resuming is not supported for models sharded at load time",
    needs=("loaded-sharded-weights", "trainer-save-model"),
    cause="""
        Trainer would save only rank 0's part of the optimizer of a model that `from_pretrained` has sharded, so it
        refuses checkpoints that hold one. Here the state is gathered into the `optimizer.bin` that accelerate writes
        for FSDP, which any number of ranks and any layout can load. Delete this patch when Trainer saves that state.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"transformers": Range("5.15.0")},
    upstream=THREAD,
    collective="one gather or broadcast for each state tensor, and an exchange of errors, in each save and load",
    targets=(
        Wrap(TRAINER, "Trainer.__init__", make_trainer, when=_REFUSES),
        Wrap(TRAINER, "Trainer.create_accelerator_and_postprocess", make_accelerator, when=_REFUSES),
        Wrap("transformers.trainer_callback", "CallbackHandler.on_init_end", on_init_end, when=_REFUSES),
        Wrap(TRAINER, "Trainer._save_optimizer_and_scheduler", save_optimizer),
        Wrap(TRAINER, "Trainer._load_optimizer_and_scheduler", load_optimizer),
    ),
)
