"""Trainer gives the model the token count of all ranks, and multiplies the loss by their number to make up for it.

A mixture of experts adds its router loss after the division, so that term ends up too heavy by the number of ranks. For
such a model the patch passes the mean count of a rank instead, and nothing needs multiplying. Delete it when Trainer
does the same.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.token_counts import multiplies_by_ranks, shards_data_only


def compute_loss(
    original: Original,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    multiplies = num_items_in_batch is not None and multiplies_by_ranks(trainer)
    if not (multiplies and adds_router_loss(trainer, inputs) and shards_data_only(trainer)):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    announce(
        PATCH.id,
        "the router loss is not multiplied by the number of ranks; if you have divided router_aux_loss_coef by that "
        "number, remove the division",
    )
    mean_count = num_items_in_batch / trainer.accelerator.num_processes
    if trainer.accelerator.mixed_precision != "no":  # it would round a tensor
        mean_count = float(mean_count)
    with overriding(trainer.args, {"average_tokens_across_devices": False}):
        return original(trainer, model, inputs, return_outputs, mean_count)


def adds_router_loss(trainer: Any, inputs: Any) -> bool:
    if trainer.compute_loss_func or trainer.label_smoother:
        return False
    config = getattr(trainer.model, "config", None)
    configs = (config, getattr(config, "text_config", None))
    if any(getattr(each, "router_aux_loss_coef", None) == 0 for each in configs):
        return False
    asked = inputs.get("output_router_logits")
    return any(getattr(each, "output_router_logits", False) for each in configs) if asked is None else bool(asked)


PATCH = Patch(
    id="router-loss-times-ranks",
    fixes="Trainer does not multiply a mixture of experts' router loss by the number of ranks",
    symptom="With output_router_logits=True, the loss under Trainer grows with the number of GPUs",
    needs=("recorded-outputs",),
    after=("loss-times-ranks",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.46.0")},
    upstream="https://github.com/huggingface/transformers/issues/48690",
    targets=(Wrap("transformers.trainer", "Trainer.compute_loss", compute_loss),),
)
