"""Trainer loses or doubles FSDP1's wrapper."""

from typing import Any

from fsdp_compat.engine.library_types import Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.trainer_sharding import has_yet_to_shard, uses_fsdp
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.units import inner, is_fsdp1, is_sharded


def init(original: Original, trainer: Trainer, model: Any = None, *args: Any, **kwargs: Any) -> None:
    around = units_around(model) if is_sharded(model) else []
    if not (around and is_fsdp1(wrapper := around[-1]) and model in (wrapper, inner(wrapper))):
        return original(trainer, model, *args, **kwargs)
    original(trainer, inner(wrapper), *args, **kwargs)
    note(SECOND_TRAINER.id, "a Trainer goes on with the FSDP1 wrap that the model has")
    trainer._set_signature_columns_if_needed()
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = wrapper
    if uses_fsdp(trainer):
        trainer.accelerator._models.append(wrapper)


SECOND_TRAINER = Patch(
    id="second-trainer",
    fixes="a second Trainer trains a model that FSDP1 has already wrapped",
    symptom="ValueError: FSDP auto wrapping requires modules to not already have FSDP applied",
    needs=("evaluate-first",),
    cause="""
        A Trainer that gets a model which FSDP1 has wrapped already strips the wrappers, or wraps the shards again. It
        also reads the columns and labels that the model takes from the wrapper's `forward`. Here it is built on the
        inner model and trains the wrapper. Delete this patch when Trainer keeps a wrap that it finds.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    targets=(Wrap("transformers.trainer", "Trainer.__init__", init),),
)


def inner_training_loop(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if has_yet_to_shard(trainer) and not getattr(trainer.accelerator, "is_fsdp2", False):
        note(KEEPS_WRAPPER.id, "Trainer trains the wrapped model")
        trainer._wrap_model(trainer.model, training=False)  # evaluate-first shards it in this call
    return original(trainer, *args, **kwargs)


KEEPS_WRAPPER = Patch(
    id="trainer-keeps-wrapper",
    fixes="Trainer of transformers 4.53.0 trains under FSDP1",
    symptom="RuntimeError: 'weight' must be 2-D, in the first step of any job",
    signatures=(r"'weight' must be 2-D",),
    needs=("evaluate-first",),
    after=("evaluate-first",),
    cause="""
        In transformers 4.53.0, Trainer wraps the model in FSDP1 and then goes on with the model inside the wrapper.
        Here the model is sharded beforehand, so Trainer has only the wrapper. Delete this patch when that release is
        no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range("4.53.0", "4.53.1")},
    upstream="https://github.com/huggingface/transformers/issues/39619",
    targets=(Wrap("transformers.trainer", "Trainer._inner_training_loop", inner_training_loop),),
)
