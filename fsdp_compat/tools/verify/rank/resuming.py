"""Has a Trainer or an accelerate job save a checkpoint before its last step, or go on from that checkpoint."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers as tf
import wrapt
from accelerate import Accelerator

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.features.checkpoints.trainers import checkpoint_folder
from fsdp_compat.tools.verify.rank.loops import progress
from fsdp_compat.tools.verify.rank.watcher import Watcher
from fsdp_compat.tools.verify.records import Record


def arrange(watcher: Watcher) -> None:
    plan, trainers = watcher.plan, []
    saved = Record(plan.resumes, 1).merged("facts")

    def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainers.append(trainer)
        trainer.add_callback(_Steering(watcher, trainer, saves=plan.saves and len(trainers) == 1))
        if plan.resumes and len(trainers) == 1:
            watcher.steps, watcher.skips_until = saved["checkpoint"], 0
            args, kwargs = (), kwargs | {"resume_from_checkpoint": str(plan.checkpoint)}
        return original(trainer, *args, **kwargs)

    def prepare(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        watcher.before_step[:] = [lambda: None if trainers else _save_or_load(watcher, accelerator)]
        return original(accelerator, *args, **kwargs)

    # A loop of the user's own cannot be entered in the middle. It runs up to there with an optimizer that does nothing.
    watcher.skips_until = saved.get("checkpoint", 0)
    intercept(tf.Trainer, "train", train)
    intercept(Accelerator, "prepare", prepare)
    for name in ("lightning.pytorch.loops.training_epoch_loop", "pytorch_lightning.loops.training_epoch_loop"):
        wrapt.register_post_import_hook(lambda found: intercept(found._TrainingEpochLoop, "advance", _advance), name)


def _advance(original: Original, loop: Any, *args: Any, **kwargs: Any) -> None:
    """Makes this step Lightning's last, so that it validates and saves as at any end."""
    original(loop, *args, **kwargs)
    if progress.has_done_enough:
        loop.trainer.should_stop, loop.min_steps, loop.trainer.fit_loop.min_epochs = True, None, 0


def _save_or_load(watcher: Watcher, accelerator: Any) -> None:
    plan = watcher.plan
    if not watcher.steps or watcher.steps != plan.steps - 1:
        return
    naming = accelerator.project_configuration
    before, naming.automatic_checkpoint_naming = naming.automatic_checkpoint_naming, False
    if plan.resumes:
        accelerator.load_state(str(plan.checkpoint))
    elif plan.saves:
        watcher.writer.write("facts", {"saving": True})
        accelerator.save_state(str(plan.checkpoint))
        watcher.writer.write("facts", {"saving": False, "checkpoint": watcher.steps})
    naming.automatic_checkpoint_naming = before


class _Steering(tf.TrainerCallback):
    """Ends `train` in the ordinary way, so that what the script does afterwards runs too."""

    def __init__(self, watcher: Watcher, trainer: Any, saves: bool) -> None:
        self._watcher, self._trainer, self._saves, self._is_saving = watcher, trainer, saves, False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        left = min(self._watcher.plan.steps - self._watcher.steps, state.max_steps - state.global_step)
        if left == 1 and self._saves and not args.save_only_model:
            control.should_save = self._is_saving = True
            self._watcher.writer.write("facts", {"saving": True})
        control.should_training_stop |= left <= 0

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_saving:
            return
        dist.barrier()
        folder = checkpoint_folder(self._trainer, None)
        if rig.rank() == 0 and folder.exists():  # a later save may delete the Trainer's own
            plan = self._watcher.plan
            written = Path(f"{plan.files}{folder.resolve()}")  # a hard link cannot leave an overlay
            shutil.copytree(written if written.exists() else folder, plan.checkpoint, copy_function=os.link)
        dist.barrier()
        self._saves = self._is_saving = False
        self._watcher.writer.write("facts", {"saving": False, "checkpoint": self._watcher.steps})
