"""Two counters are restored in a way that is right only on the same number of ranks.

Before transformers 5.2, Trainer replaces the per-device batch size with the checkpoint's, which changes the global
batch and the place in the data. accelerate keeps its gradient accumulation count in each rank's file of random states,
so ranks that are new start at zero and step at other times. Delete this patch when neither depends on the rank count.
"""

from pathlib import Path
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.saving_trainers import holds_fsdp_state, trains_with_fsdp
from fsdp_compat.ranks.agreement import from_every_rank

_OLD_TRAINER = {"transformers": Range(fixed="5.2")}


def training_loop(original: Original, trainer: Any, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    checkpoint, chosen = kwargs.get("resume_from_checkpoint"), trainer.args.train_batch_size
    if checkpoint and batch_size != chosen and _has_fixed_batch(trainer) and _rank_count_differs(trainer, checkpoint):
        announce(PATCH.id, f"on this number of ranks the batch size per device is {chosen}, not {batch_size}")
        batch_size = chosen
    return original(trainer, batch_size, *args, **kwargs)


def _has_fixed_batch(trainer: Any) -> bool:
    return trains_with_fsdp(trainer) and not trainer.args.auto_find_batch_size


def _rank_count_differs(trainer: Any, checkpoint: str) -> bool:
    """Each rank leaves one file of random states, perhaps on its own machine only."""
    seen = from_every_rank({file.name for file in Path(checkpoint).glob("rng_state*.pth")})
    return len(set().union(*seen)) not in (0, trainer.args.world_size)


def save_checkpoint(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _has_fixed_batch(trainer):
        trainer.state.train_batch_size = trainer._train_batch_size  # or the next resume brings the old size back
    return original(trainer, *args, **kwargs)


def load_state(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *args, **kwargs)
    if holds_fsdp_state(accelerator):
        accelerator.step, *others = from_every_rank(accelerator.step)
        if set(others) - {accelerator.step}:
            announce(PATCH.id, "ranks that are new to the run take up its count of accumulated batches")
    return result


PATCH = Patch(
    id="resume-rank-count",
    fixes="a run resumed on another number of ranks keeps its chosen batch size, and its ranks stay in step",
    symptom="After resuming on more or fewer GPUs, per_device_train_batch_size is ignored, or the ranks hang",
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
        Wrap("transformers.trainer", "Trainer._save_checkpoint", save_checkpoint, when=_OLD_TRAINER),
        Wrap("accelerate.accelerator", "Accelerator.load_state", load_state),
    ),
    upstream="https://github.com/huggingface/transformers/pull/43718",
    collective="one small exchange in each load",
)
