"""`Trainer.save_model` has a branch for FULL_STATE_DICT only, and with any other format returns having done nothing.

Where it does save, it hands rank 0 a model that is still wrapped: torch.compile's prefix stays in the keys, FSDP2's
class name reaches the config, and peft starts a gather that the other ranks never join. Here every rank gathers, and
the Trainer saves an unsharded twin. Delete this patch when `save_model` writes what one process would.
"""

from pathlib import Path
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.ranks import failing_together
from fsdp_compat.toolkit.saving_trainers import trains_with_fsdp


def save_model(original: Original, trainer: Any, output_dir: Any = None, _internal_call: bool = False) -> Any:
    if not trains_with_fsdp(trainer):
        return original(trainer, output_dir, _internal_call)
    is_full = "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    # A sharded checkpoint is meant to need no gather. The internal call without a folder is push_to_hub's.
    if _internal_call and output_dir is not None and not is_full:
        return original(trainer, output_dir, _internal_call)
    from fsdp_compat.toolkit.checkpoints.gather import gather_weights
    from fsdp_compat.toolkit.checkpoints.layout import Layout
    from fsdp_compat.toolkit.checkpoints.roll_call import roll_call

    layout = Layout(trainer.model)
    if layout.is_extended or layout.group is not None:
        return original(trainer, output_dir, _internal_call)
    note(PATCH.id, "save_model gathers the model and writes it as one process would")
    folder = Path(trainer.args.output_dir if output_dir is None else output_dir)
    if layout.is_sharded and not layout.is_summoned:
        roll_call("trainer.save_model", "Call it on every rank; only rank 0 writes.")
        values = gather_weights(_needed(trainer, layout), trainer.args.should_save)
        with failing_together(f"saving the model to {folder} failed"):
            if trainer.args.should_save:
                _write(trainer, layout, values, folder)
    elif trainer.args.should_save:  # nothing to gather, so one rank may call it alone
        _write(trainer, layout, gather_weights(_needed(trainer, layout), True), folder)
    if trainer.args.push_to_hub and not _internal_call:
        revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
        trainer.push_to_hub(commit_message="Model save", **revision)
    return None


def _needed(trainer: Any, layout: Any) -> Any:
    """Trainer saves only a peft model's adapter. A subclass may want more."""
    from transformers import Trainer

    from fsdp_compat.toolkit.checkpoints.adapters import weights_peft_may_save

    return weights_peft_may_save(layout) if type(trainer)._save is Trainer._save else layout.weights


def _write(trainer: Any, layout: Any, values: Any, folder: Path) -> None:
    from fsdp_compat.toolkit.checkpoints.pretrained import ready_to_save
    from fsdp_compat.toolkit.checkpoints.staging import staged_alone

    sharded = trainer.model
    trainer.model, state = ready_to_save(layout, values)
    try:
        with staged_alone(folder) as target:
            trainer._save(str(target), state_dict=state)
    finally:
        trainer.model = sharded


PATCH = Patch(
    id="trainer-save-model",
    fixes="trainer.save_model writes a folder that from_pretrained loads, whatever the checkpoint format",
    symptom="trainer.save_model() writes nothing, hangs with modules_to_save, or saves weights that do not load",
    signatures=(r"were not used when initializing.*_orig_mod\.",),
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range()},
    targets=(Wrap("transformers.trainer", "Trainer.save_model", save_model),),
    upstream="https://github.com/huggingface/transformers/issues/30491",
    collective="one gather for each tensor, and an exchange of errors, in save_model",
)
