"""sentence-transformers saves module by module and loads a checkpoint into a new model, as if no weight were a shard.

Here it saves an unsharded copy, and under FSDP loads as transformers' Trainer does. A loss's own parameters, which its
optimizer holds, get the gradient of all ranks. Delete this patch when sentence-transformers does these.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import extra_parameters
from fsdp_compat.features.wrapping.trainer_sharding import uses_fsdp
from fsdp_compat.fsdp.tensor_table import SWAPS
from fsdp_compat.fsdp.units import is_sharded

TRAINER = "sentence_transformers.base.trainer"


def save(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model):
        return original(model, *args, **kwargs)
    from fsdp_compat.features.checkpoints.pretrained import write_unsharded

    note(PATCH.id, "save gathers the model and writes it as one process would")
    return write_unsharded(model, "save", lambda unsharded: original(unsharded, *args, **kwargs))


def load_checkpoint(original: Original, trainer: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
    from transformers import Trainer

    load = Trainer._load_from_checkpoint if uses_fsdp(trainer) and is_sharded(trainer.model) else original
    return load(trainer, checkpoint_path, *args, **kwargs)


def load_best_model(original: Original, trainer: Any) -> Any:
    from transformers import Trainer

    if not uses_fsdp(trainer):
        return original(trainer)
    if (step := trainer.state.best_model_checkpoint.rpartition("-")[2]).isdigit():
        trainer.model.model_card_data.set_best_model_step(int(step))
    return Trainer._load_best_model(trainer)


def optimizer_settings(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if uses_fsdp(trainer):
        losses, own = (
            trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss],
            {*trainer.model.parameters()},
        )
        if shared := [p for loss in losses for p in loss.parameters() if p.requires_grad and p not in own]:
            note(PATCH.id, "the loss's own parameters train as one on all ranks")
            extra_parameters.share(shared)
    return original(trainer, *args, **kwargs)


PATCH = Patch(
    id="embedding-trainer",
    fixes="sentence-transformers' trainers save, resume and load the best model, and train a loss's own parameters",
    symptom="TypeError: _load_from_checkpoint() takes 2 positional arguments but 3 were given",
    needs=("outside-parameters", "trainer-save-model", "resume-weights", "call-a-part", "checkpoint-weights"),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"sentence-transformers": Range("6.0")},
    targets=(
        Wrap("sentence_transformers.base.model", "BaseModel.save", save),
        Wrap(TRAINER, "BaseTrainer._load_from_checkpoint", load_checkpoint),
        Wrap(TRAINER, "BaseTrainer._load_best_model", load_best_model),
        Wrap(TRAINER, "BaseTrainer.get_optimizer_cls_and_kwargs", optimizer_settings),
        SWAPS,
    ),
)
