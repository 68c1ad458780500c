"""Trainer's label smoothing shifts the labels only if it finds the model's class name among the causal models.

`fully_shard` renames the class, so a language model is trained to repeat its input and the loss falls nicely. This
patch shows Trainer the name that the model had. Delete it when Trainer looks through FSDP2's class.
"""

import contextlib
import functools
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import is_fsdp2, uncompiled


def compute_loss(original: Original, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.label_smoother is None:
        return original(trainer, model, *args, **kwargs)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    top = uncompiled(model)
    with contextlib.ExitStack() as stack:
        for renamed in filter(is_fsdp2, {top, top.get_base_model() if hasattr(top, "get_base_model") else top}):
            name = type(renamed).__name__.removeprefix("FSDP")
            if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
                announce(PATCH.id, "label smoothing shifts the labels, as it does without FSDP2")
            stack.enter_context(overriding(renamed, {"_get_name": functools.partial(str, name)}))
        return original(trainer, model, *args, **kwargs)


PATCH = Patch(
    id="label-smoothing",
    fixes="with label_smoothing_factor under FSDP2, a causal model still learns the next token",
    symptom="With label smoothing under FSDP2 the loss falls fast, and the model only repeats its last token",
    needs=("loss-times-ranks",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(), "torch": Range("2.4")},
    targets=(Wrap("transformers.trainer", "Trainer.compute_loss", compute_loss),),
)
