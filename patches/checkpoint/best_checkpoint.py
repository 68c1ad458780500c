"""Trainer records a checkpoint as the best only if its folder exists just after `save_model`.

For a sharded checkpoint nothing has been written by then, so the record lags one save behind, and a rank that looks
late disagrees with the others. This patch makes the folder first. Delete it when Trainer looks after the whole save.
"""

import os
from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.saving_trainers import checkpoint_folder, trains_with_fsdp
from fsdp_compat.ranks.agreement import failing_together


def save_checkpoint(original: Original, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if trains_with_fsdp(trainer):
        folder = checkpoint_folder(trainer, trial)
        # Each rank judges the best step from its own metrics, so the collective must not depend on that.
        with failing_together(f"saving {folder} failed"):
            if getattr(trainer.state, "best_global_step", None) == trainer.state.global_step:
                is_sharded = "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
                say = announce if is_sharded and trainer.args.load_best_model_at_end else note
                say(PATCH.id, "a checkpoint is recorded as the best when it is saved, not one save later")
                os.makedirs(folder, exist_ok=True)
    return original(trainer, model, trial, *args, **kwargs)


PATCH = Patch(
    id="best-checkpoint",
    fixes="load_best_model_at_end loads the best checkpoint when that is the newest",
    symptom="With SHARDED_STATE_DICT, load_best_model_at_end loads the second best checkpoint, or hangs",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.50.0")},
    targets=(Wrap("transformers.trainer", "Trainer._save_checkpoint", save_checkpoint),),
    collective="an exchange of errors in each of Trainer's checkpoint saves",
)
