"""In transformers 4.46.2, Trainer runs the last batch of each step in `no_sync`, and not the others.

The optimizer then meets gradients that were never reduced. Here every batch is reduced. Delete this patch when that
release is no longer supported.
"""

import contextlib
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.trainer_sharding import uses_fsdp


def inner_training_loop(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not uses_fsdp(trainer):
        return original(trainer, *args, **kwargs)
    note(PATCH.id, "the gradients of a step's last batch are reduced")
    with overriding(trainer.accelerator, {"no_sync": lambda model: contextlib.nullcontext()}):
        return original(trainer, *args, **kwargs)


PATCH = Patch(
    id="trainer-last-batch",
    fixes="Trainer of transformers 4.46.2 steps on reduced gradients",
    symptom="In optimizer.step: The size of tensor a (...) must match the size of tensor b (...)",
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range("4.46.2", "4.46.3")},
    targets=(Wrap("transformers.trainer", "Trainer._inner_training_loop", inner_training_loop),),
)
