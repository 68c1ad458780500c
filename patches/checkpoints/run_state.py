"""What a checkpoint records of the run: the best step, the random state and the counters."""

import os
from pathlib import Path
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.checkpoints.trainers import checkpoint_folder, holds_fsdp_state, trains_with_fsdp
from fsdp_compat.ranks.agreement import failing_together, from_every_rank


def make_best_folder(original: Original, trainer: Trainer, model: Module, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if trains_with_fsdp(trainer):
        folder = checkpoint_folder(trainer, trial)
        # Each rank judges the best step from its own metrics, so the collective must not depend on that.
        with failing_together(f"saving {folder} failed"):
            if getattr(trainer.state, "best_global_step", None) == trainer.state.global_step:
                is_sharded = "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
                say = announce if is_sharded and trainer.args.load_best_model_at_end else note
                say(BEST_CHECKPOINT.id, "a checkpoint is recorded as the best when it is saved, not one save later")
                os.makedirs(folder, exist_ok=True)
    return original(trainer, model, trial, *args, **kwargs)


BEST_CHECKPOINT = Patch(
    id="best-checkpoint",
    fixes="load_best_model_at_end loads the best checkpoint when that is the newest",
    symptom="With SHARDED_STATE_DICT, load_best_model_at_end loads the second best checkpoint, or hangs",
    cause="""
        Trainer records a checkpoint as the best only if its folder exists just after `save_model`. For a sharded
        checkpoint nothing has been written by then, so the record lags one save behind, and a rank that looks late
        disagrees with the others. This patch makes the folder first. Delete it when Trainer looks after the whole
        save.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.50.0")},
    upstream="https://github.com/huggingface/transformers/pull/40923",
    targets=(Wrap("transformers.trainer", "Trainer._save_checkpoint", make_best_folder),),
    collective="an exchange of errors in each of Trainer's checkpoint saves",
)


def load_rng_state(original: Original, trainer: Trainer, checkpoint: Any) -> Any:
    if checkpoint is None or not trains_with_fsdp(trainer):
        return original(trainer, checkpoint)
    import numpy
    from torch.serialization import get_safe_globals, safe_globals

    note(RANDOM_STATE.id, "numpy's random state is allowed to load")
    keys = numpy.zeros(1, numpy.uint32)
    needed = (keys.__reduce__()[0], numpy.ndarray, numpy.dtype, type(keys.dtype))
    # Leaving the block would also withdraw what the user had allowed.
    with safe_globals([kind for kind in needed if kind not in get_safe_globals()]):
        return original(trainer, checkpoint)


RANDOM_STATE = Patch(
    id="resume-random-state",
    fixes="an older Trainer resumes on torch 2.6 and later",
    symptom="UnpicklingError: Weights only load failed, in _load_rng_state",
    signatures=(r"in _load_rng_state\n(.*\n){1,12}.*Weights only load failed",),
    cause="""
        Trainer saves numpy's random state, which torch 2.6 no longer unpickles by default, so no run can resume. Here
        numpy's array types are allowed while that one file is read. Delete this patch when transformers 4.46 is no
        longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6"), "transformers": Range(fixed="4.47.0")},
    upstream="https://github.com/huggingface/transformers/issues/34631",
    targets=(Wrap("transformers.trainer", "Trainer._load_rng_state", load_rng_state),),
)


_OLD_TRAINER = {"transformers": Range(fixed="5.2")}


def training_loop(original: Original, trainer: Trainer, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    checkpoint, chosen = kwargs.get("resume_from_checkpoint"), trainer.args.train_batch_size
    if checkpoint and batch_size != chosen and _has_fixed_batch(trainer) and _rank_count_differs(trainer, checkpoint):
        announce(RANK_COUNT.id, f"on this number of ranks the batch size per device is {chosen}, not {batch_size}")
        batch_size = chosen
    return original(trainer, batch_size, *args, **kwargs)


def _has_fixed_batch(trainer: Trainer) -> bool:
    return trains_with_fsdp(trainer) and not trainer.args.auto_find_batch_size


def _rank_count_differs(trainer: Trainer, checkpoint: str) -> bool:
    """Each rank leaves one file of random states, perhaps on its own machine only."""
    seen = from_every_rank({file.name for file in Path(checkpoint).glob("rng_state*.pth")})
    return len(set().union(*seen)) not in (0, trainer.args.world_size)


def record_batch_size(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if _has_fixed_batch(trainer):
        trainer.state.train_batch_size = trainer._train_batch_size  # or the next resume brings the old size back
    return original(trainer, *args, **kwargs)


def load_state(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *args, **kwargs)
    if holds_fsdp_state(accelerator):
        accelerator.step, *others = from_every_rank(accelerator.step)
        if set(others) - {accelerator.step}:
            announce(RANK_COUNT.id, "ranks that are new to the run take up its count of accumulated batches")
    return result


RANK_COUNT = Patch(
    id="resume-rank-count",
    fixes="a run resumed on another number of ranks keeps its chosen batch size, and its ranks stay in step",
    symptom="After resuming on more or fewer GPUs, per_device_train_batch_size is ignored, or the ranks hang",
    cause="""
        Two counters are restored in a way that is right only on the same number of ranks. Before transformers 5.2,
        Trainer replaces the per-device batch size with the checkpoint's, which changes the global batch and the place
        in the data. accelerate keeps its gradient accumulation count in each rank's file of random states, so ranks
        that are new start at zero and step at other times. Delete this patch when neither depends on the rank count.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap(
            "transformers.trainer",
            "Trainer._inner_training_loop",
            training_loop,
            arguments=("resume_from_checkpoint",),
            when=_OLD_TRAINER,
        ),
        Wrap("transformers.trainer", "Trainer._save_checkpoint", record_batch_size, when=_OLD_TRAINER),
        Wrap("accelerate.accelerator", "Accelerator.load_state", load_state),
    ),
    upstream="https://github.com/huggingface/transformers/pull/43718",
    collective="one small exchange in each load",
)
