"""In transformers 4.53.0, Trainer wraps the model in FSDP1 and then goes on with the model inside the wrapper.

Here the model is sharded beforehand, so Trainer has only the wrapper. Delete this patch when that release is no longer
supported.
"""

from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.trainer_sharding import has_yet_to_shard


def inner_training_loop(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if has_yet_to_shard(trainer) and not getattr(trainer.accelerator, "is_fsdp2", False):
        note(PATCH.id, "Trainer trains the wrapped model")
        trainer._wrap_model(trainer.model, training=False)  # evaluate-first shards it in this call
    return original(trainer, *args, **kwargs)


PATCH = Patch(
    id="trainer-keeps-wrapper",
    fixes="Trainer of transformers 4.53.0 trains under FSDP1",
    symptom="RuntimeError: 'weight' must be 2-D, in the first step of any job",
    signatures=(r"'weight' must be 2-D",),
    needs=("evaluate-first",),
    after=("evaluate-first",),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range("4.53.0", "4.53.1")},
    targets=(Wrap("transformers.trainer", "Trainer._inner_training_loop", inner_training_loop),),
)
