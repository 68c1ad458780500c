"""A save that fails can take an earlier checkpoint with it.

`save_state` deletes old checkpoints before it writes the new one. It, `save_model` and Trainer overwrite an existing
folder file by file, which leaves new weights beside an old optimizer. Trainer's rank 0 rotates checkpoints without
knowing whether the other ranks wrote theirs. Delete this patch when they replace nothing until every rank has finished.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.ranks import failing_together
from fsdp_compat.toolkit.saving_trainers import STATE_FILE, checkpoint_folder, trains_with_fsdp
from fsdp_compat.toolkit.units import is_sharded


def save_state(original: Original, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    project = accelerator.project_configuration
    automatic, iteration = project.automatic_checkpoint_naming, project.iteration
    if accelerator.distributed_type != "FSDP" or (output_dir is None and not automatic):
        return original(accelerator, output_dir, *args, **kwargs)
    from fsdp_compat.toolkit.checkpoints.roll_call import roll_call
    from fsdp_compat.toolkit.checkpoints.staging import numbered_save, staged_together

    roll_call("accelerator.save_state", "Call it on every rank.")
    with numbered_save(accelerator, output_dir) as folder, staged_together(folder) as target:
        project.automatic_checkpoint_naming = False
        try:
            with failing_together(f"saving to {folder} failed"):
                original(accelerator, str(target), *args, **kwargs)
        except Exception:
            project.iteration = iteration  # the ranks whose part went well have counted it
            raise
        finally:
            project.automatic_checkpoint_naming = automatic
    return folder


def save_model(original: Original, accelerator: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.distributed_type != "FSDP" or not is_sharded(model) or os.path.isfile(save_directory):
        return original(accelerator, model, save_directory, *args, **kwargs)
    import tempfile

    from fsdp_compat.toolkit.checkpoints.roll_call import roll_call
    from fsdp_compat.toolkit.checkpoints.staging import staged_together

    roll_call("accelerator.save_model", "Call it on every rank; only rank 0 writes.")
    each_node = accelerator.project_configuration.save_on_each_node
    writes = accelerator.is_local_main_process if each_node else accelerator.is_main_process
    with staged_together(Path(save_directory)) as target, failing_together(f"saving to {save_directory} failed"):
        # A rank that writes nothing still clears out "old" pieces, which may be the ones that rank 0 has just written.
        with contextlib.nullcontext(target) if writes else tempfile.TemporaryDirectory() as folder:
            original(accelerator, model, str(folder), *args, **kwargs)
    return None


def save_checkpoint(original: Original, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if not trains_with_fsdp(trainer):
        return original(trainer, model, trial, *args, **kwargs)
    from fsdp_compat.toolkit.checkpoints.staging import set_aside

    folder = checkpoint_folder(trainer, trial)
    with set_aside(folder, STATE_FILE), failing_together(f"saving {folder} failed"):
        result = original(trainer, model, trial, *args, **kwargs)
    return result


def save_on_every_rank(original: Original, trainer: Any, output_dir: Any) -> Any:
    if not trains_with_fsdp(trainer):
        return original(trainer, output_dir)
    with failing_together(f"saving {output_dir} failed"):
        result = original(trainer, output_dir)
    return result


PATCH = Patch(
    id="failed-save",
    fixes="a save that fails raises on every rank and leaves earlier checkpoints as they were",
    symptom="The disk filled up during a save, and the last good checkpoint is gone or half overwritten",
    signatures=(r"PytorchStreamWriter failed writing file",),
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(), "accelerate": Range()},
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.save_state", save_state),
        Wrap("accelerate.accelerator", "Accelerator.save_model", save_model),
        Wrap("transformers.trainer", "Trainer._save_checkpoint", save_checkpoint),
        Wrap("transformers.trainer", "Trainer._save_optimizer_and_scheduler", save_on_every_rank),
        Wrap("transformers.trainer", "Trainer._save_scaler", save_on_every_rank, optional=True),
        Wrap("transformers.trainer", "Trainer._save_rng_state", save_on_every_rank),
    ),
    collective="a few exchanges of errors in each save",
)
