"""Trainer's label smoothing shifts the labels only if it finds the model's class name among the causal models.

`fully_shard` renames the class, so a language model is trained to repeat its input and the loss falls nicely. This
patch shows Trainer the name that the model had, unless the script has shifted the labels itself. Delete it when
Trainer looks through FSDP2's class.
"""

import contextlib
import functools
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import is_fsdp2, uncompiled

_SHIFTED = "_fsdp_compat_labels_are_shifted"


def compute_loss(original: Original, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.label_smoother is None:
        return original(trainer, model, inputs, *args, **kwargs)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    top = uncompiled(model)
    with contextlib.ExitStack() as stack:
        for renamed in filter(is_fsdp2, {top, top.get_base_model() if hasattr(top, "get_base_model") else top}):
            name = type(renamed).__name__.removeprefix("FSDP")
            if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and not are_shifted(trainer, inputs):
                announce(PATCH.id, "label smoothing shifts the labels, as without FSDP2; remove any shift of your own")
                stack.enter_context(overriding(renamed, {"_get_name": functools.partial(str, name)}))
        return original(trainer, model, inputs, *args, **kwargs)


def are_shifted(trainer: Any, inputs: Any) -> bool:
    """Is each label the next token, and not the present one? The first batch that shows either settles it."""
    tokens, labels = inputs.get("input_ids"), inputs.get("labels")
    if _SHIFTED not in vars(trainer) and tokens is not None and labels is not None and tokens.shape == labels.shape:
        ignored = labels == trainer.label_smoother.ignore_index
        are_present = bool((ignored | (labels == tokens)).all())
        are_next = bool((ignored[..., :-1] | (labels[..., :-1] == tokens[..., 1:])).all())
        if not (are_present and are_next):
            vars(trainer)[_SHIFTED] = are_next
    return vars(trainer).get(_SHIFTED, False)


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
