"""trl's GKDTrainer divides its loss by the token count of all ranks, and FSDP then averages over the ranks as well.

Trainer's own loss is multiplied by their number for that reason. Here GKD's is too. Delete this patch when trl does it.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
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
    result = original(trainer, model, inputs, return_outputs, num_items_in_batch)
    if num_items_in_batch is None or not shards_data_only(trainer) or not multiplies_by_ranks(trainer):
        return result
    announce(
        PATCH.id,
        "the distillation loss is multiplied by the number of ranks, whose tokens it is divided by; remove any such "
        "factor of your own from the loss or the learning rate",
    )
    ranks = trainer.args.world_size
    return (result[0] * ranks, *result[1:]) if return_outputs else result * ranks


PATCH = Patch(
    id="distillation-loss",
    fixes="trl's GKDTrainer takes one process's step",
    symptom="GKD's loss and grad_norm shrink with the number of GPUs",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"trl": Range("1.7.0")},  # earlier releases take a mean
    targets=(Wrap("trl.experimental.gkd.gkd_trainer", "GKDTrainer.compute_loss", compute_loss, optional=True),),
)
