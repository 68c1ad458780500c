"""Saves that fail or are killed, and the checkpoints that they leave."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.checkpoints.trainers import (
    checkpoint_folder,
    holds_fsdp_state,
    saves_shards,
    trains_with_fsdp,
)
from fsdp_compat.fsdp.units import is_sharded
from fsdp_compat.ranks.agreement import failing_together, from_every_rank, on_any_rank
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

CHANGE = "a save replaces nothing until every rank has written its part"


def save_state(original: Original, accelerator: Accelerator, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    project = accelerator.project_configuration
    if not holds_fsdp_state(accelerator) or (output_dir is None and not project.automatic_checkpoint_naming):
        return original(accelerator, output_dir, *args, **kwargs)
    from fsdp_compat.features.checkpoints.room import retrying

    note(FAILED_SAVE.id, CHANGE)
    wait_for_all_ranks("accelerator.save_state", "Call it on every rank.")
    place = Path(accelerator.project_dir, "checkpoints") if project.automatic_checkpoint_naming else output_dir
    return retrying(lambda: write_state(original, accelerator, output_dir, *args, **kwargs), place)


def write_state(original: Original, accelerator: Accelerator, output_dir: Any, *args: Any, **kwargs: Any) -> Path:
    from fsdp_compat.features.checkpoints.numbered_folders import next_folder
    from fsdp_compat.features.checkpoints.staging import JointSave

    project = accelerator.project_configuration
    is_numbered = project.automatic_checkpoint_naming
    place = next_folder(accelerator) if is_numbered else contextlib.nullcontext(Path(output_dir))
    with place as folder, JointSave(folder) as save:
        hooks = list(accelerator._save_model_state_pre_hook.values())
        asked = str(folder) if is_numbered else output_dir
        in_folder = {0: functools.partial(run_hooks, hooks, save, asked)} if on_any_rank(bool(hooks)) else {}
        with overriding(accelerator, {"_save_model_state_pre_hook": in_folder}):
            # The count goes up only if every rank's part went well.
            with overriding(project, {"automatic_checkpoint_naming": False, "iteration": project.iteration}):
                with failing_together(f"saving to {folder} failed"):
                    original(accelerator, str(save.target), *args, **kwargs)
    project.iteration += 1
    return folder


def run_hooks(hooks: list[Any], save: Any, folder: Any, models: Any, weights: Any, staging: Any) -> None:
    """As on stock, a hook gets the folder that was asked for, with the new weights and its own old files in it."""
    save.publish()
    for hook in hooks:
        hook(models, weights, folder)


def save_model(
    original: Original, accelerator: Accelerator, model: Module, save_directory: Any, *args: Any, **kwargs: Any
) -> Any:
    if accelerator.distributed_type != "FSDP" or not is_sharded(model) or os.path.isfile(save_directory):
        return original(accelerator, model, save_directory, *args, **kwargs)
    import tempfile

    from fsdp_compat.features.checkpoints.room import retrying
    from fsdp_compat.features.checkpoints.staging import staged_alone
    from fsdp_compat.fsdp.weights.index import Layout

    note(FAILED_SAVE.id, CHANGE)
    layout = Layout(model)
    if layout.needs_gather:
        wait_for_all_ranks("accelerator.save_model", "Call it on every rank; only rank 0 writes.", layout.group)
    together = functools.partial(failing_together, f"saving to {save_directory} failed", layout.group)
    ending = together if layout.needs_gather else contextlib.nullcontext
    each_node = accelerator.project_configuration.save_on_each_node
    writes = accelerator.is_local_main_process if each_node else accelerator.is_main_process

    def save() -> Any:
        with ending(), contextlib.ExitStack() as stack:
            with ending():  # ahead of the gather
                os.makedirs(save_directory, exist_ok=True)
                # A rank that writes nothing still clears out "old" pieces, which rank 0 may have just written.
                place: Any = staged_alone(Path(save_directory)) if writes else tempfile.TemporaryDirectory()
                folder = stack.enter_context(place)
            return original(accelerator, model, str(folder), *args, **kwargs)

    return retrying(save, save_directory, layout.group)


def save_checkpoint(original: Original, trainer: Trainer, model: Module, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if not saves_shards(trainer):
        return original(trainer, model, trial, *args, **kwargs)
    from fsdp_compat.features.checkpoints.room import retrying
    from fsdp_compat.features.checkpoints.trainer_folders import replacing

    note(FAILED_SAVE.id, CHANGE)
    folder = checkpoint_folder(trainer, trial)
    # Each rank's last file. Rank 0 then writes the state file, which says that all the others are there.
    last = {"_save_rng_state": failing_together(f"saving {folder} failed")(trainer._save_rng_state)}

    def save() -> Any:
        with replacing(folder, trainer.args.should_save), overriding(trainer, last):
            return original(trainer, model, trial, *args, **kwargs)

    return retrying(save, folder)


FAILED_SAVE = Patch(
    id="failed-save",
    fixes="a save that fails raises on every rank, and neither that nor a kill leaves a mixture of two checkpoints",
    symptom="The disk filled up during a save, and the last good checkpoint is gone or half overwritten",
    needs=("checkpoint-weights", "checkpoint-optimizer"),  # they exchange errors ahead of their gathers
    after=("best-checkpoint",),
    cause="""
        A save that fails, or is killed, can take an earlier checkpoint with it. `save_state` deletes old checkpoints
        before it writes the new one. It, `save_model` and Trainer overwrite an existing folder file by file, which
        leaves new weights beside an old optimizer. Trainer's rank 0 rotates checkpoints without knowing whether the
        other ranks wrote theirs. Delete this patch when they replace nothing until every rank has finished.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(), "accelerate": Range()},
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.save_state", save_state),
        Wrap("accelerate.accelerator", "Accelerator.save_model", save_model),
        Wrap("transformers.trainer", "Trainer._save_checkpoint", save_checkpoint),
    ),
    collective="a few exchanges of errors in each save",
)


CHECK = "a checkpoint's files are checked before anything is loaded"


def train(original: Original, trainer: Trainer, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    if resume_from_checkpoint and saves_shards(trainer):
        from fsdp_compat.features.checkpoints import completeness, trainer_folders

        note(INCOMPLETE.id, CHECK)
        if resume_from_checkpoint is True:
            listing = functools.partial(trainer_folders.newest_first, Path(trainer.args.output_dir))
            newest = completeness.newest_whole(listing, trainer_folders.is_whole, trainer.args.save_on_each_node)
            resume_from_checkpoint = newest or True
        if resume_from_checkpoint is not True:
            completeness.check_trainer_files(trainer, Path(resume_from_checkpoint))
    return original(trainer, resume_from_checkpoint, *args, **kwargs)


def load_from_checkpoint(original: Original, trainer: Trainer, resume_from_checkpoint: Any, model: Any = None) -> Any:
    if trains_with_fsdp(trainer):
        from accelerate.utils import load_fsdp_model

        from fsdp_compat.features.checkpoints.files import MODEL, plain_layout

        # Only rank 0 needs the weights file, but Trainer would send the ranks that lack it down other paths.
        seen = from_every_rank(any(Path(resume_from_checkpoint).glob(f"{MODEL}*")))
        plugin, loaded = trainer.accelerator.state.fsdp_plugin, trainer.model if model is None else model
        if not all(seen) and plain_layout(plugin, loaded):
            load_fsdp_model(plugin, trainer.accelerator, loaded, resume_from_checkpoint, adapter_only=True)
            return None
    return original(trainer, resume_from_checkpoint, model)


def load_optimizer(original: Original, trainer: Trainer, checkpoint: Any) -> Any:
    if checkpoint is not None and trains_with_fsdp(trainer):
        import torch
        from accelerate.utils import load_fsdp_optimizer

        from fsdp_compat.features.checkpoints.completeness import holds_optimizer

        # Likewise: Trainer would skip the optimizer on a machine without rank 0's file, and the others would wait.
        seen = from_every_rank(holds_optimizer(Path(checkpoint)))
        if seen[0] and not all(seen):
            accelerator = trainer.accelerator
            load_fsdp_optimizer(
                accelerator.state.fsdp_plugin, accelerator, trainer.optimizer, trainer.model, checkpoint
            )
            trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))
            return None
    return original(trainer, checkpoint)


def load_state(original: Original, accelerator: Accelerator, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    if holds_fsdp_state(accelerator):
        from fsdp_compat.features.checkpoints import completeness, numbered_folders

        note(INCOMPLETE.id, CHECK)
        if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
            listing = functools.partial(numbered_folders.newest_first, accelerator.project_dir)
            input_dir = completeness.newest_whole(listing, numbered_folders.is_whole)
        if input_dir is not None:  # else accelerate says what is wrong
            completeness.check_accelerate_files(accelerator, Path(input_dir).expanduser())
    return original(accelerator, input_dir, *args, **kwargs)


INCOMPLETE = Patch(
    id="incomplete-checkpoint",
    fixes="a checkpoint with a missing or damaged file stops every rank, before anything is loaded",
    symptom="A resumed run starts with a fresh optimizer and learning rate, or one rank crashes and the rest hang",
    needs=("failed-save",),  # it marks the saves that never finished
    cause="""
        Trainer resumes without a word from a checkpoint that has lost its optimizer or scheduler. It also gives a
        folder without FSDP's own files to loaders that know nothing of shards, takes the remains of an interrupted
        save for the latest checkpoint, and raises on one rank only if that rank's file is damaged. `load_state`
        replaces the weights before it finds that the optimizer is unreadable. Delete this patch when both check
        first.
    """,
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(), "accelerate": Range()},
    targets=(
        Wrap("transformers.trainer", "Trainer.train", train),
        Wrap("transformers.trainer", "Trainer._load_from_checkpoint", load_from_checkpoint),
        Wrap("transformers.trainer", "Trainer._load_optimizer_and_scheduler", load_optimizer),
        Wrap("accelerate.accelerator", "Accelerator.load_state", load_state),
    ),
    upstream="https://github.com/huggingface/transformers/pull/39599",
    collective="a few exchanges of errors before a checkpoint is loaded",
)
