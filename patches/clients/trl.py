"""trl's reference model and distillation loss."""

from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.token_counts import multiplies_by_ranks, shards_data_only, watched
from fsdp_compat.fsdp.units import is_sharded, plain_name


def compute_loss(
    original: Original,
    trainer: Trainer,
    model: Module,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    if num_items_in_batch is None or not shards_data_only(trainer) or not multiplies_by_ranks(trainer):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    from trl.experimental.gkd.gkd_trainer import GKDTrainer

    reads: list[str] = []
    is_trls = trainer.generalized_jsd_loss is GKDTrainer.generalized_jsd_loss
    count = num_items_in_batch if is_trls else watched(num_items_in_batch, trainer.args.device, reads)
    result = original(trainer, model, inputs, return_outputs, count)
    if not is_trls and not reads:  # a subclass's loss may be a mean
        return result
    announce(
        DISTILLATION_LOSS.id,
        "the distillation loss is multiplied by the number of ranks, whose tokens it is divided by; remove any such "
        "factor of your own from the loss or the learning rate",
    )
    ranks = trainer.args.world_size
    return (result[0] * ranks, *result[1:]) if return_outputs else result * ranks


DISTILLATION_LOSS = Patch(
    id="distillation-loss",
    fixes="trl's GKDTrainer takes one process's step",
    symptom="GKD's loss and grad_norm shrink with the number of GPUs",
    cause="""
        trl's GKDTrainer divides its loss by the token count of all ranks, and FSDP then averages over the ranks as
        well. Trainer's own loss is multiplied by their number for that reason. Here GKD's is too. Delete this patch
        when trl does it.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"trl": Range("1.7.0")},  # earlier releases take a mean
    targets=(Wrap("trl.experimental.gkd.gkd_trainer", "GKDTrainer.compute_loss", compute_loss, optional=True),),
)


def prepare_fsdp(original: Original, model: Module, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    if getattr(accelerator, "is_fsdp2", False) and not is_sharded(model):
        say = announce if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading else note
        say(REFERENCE_MODEL.id, "the reference model is loaded and sharded as the trained model is")
        model = shard_for_evaluation(model, accelerator)
    return original(model, accelerator, *args, **kwargs)


def shard_for_evaluation(model: Module, accelerator: Accelerator) -> Module:
    """It needs no fp32 master weights, and may lack the blocks that are named for the trained model."""
    from accelerate.utils import fsdp_utils
    from accelerate.utils.dataclasses import get_module_class_from_name

    plugin = accelerator.state.fsdp_plugin
    blocks = [name for name in plugin.transformer_cls_names_to_wrap or () if get_module_class_from_name(model, name)]
    trainable = {plain_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    with overriding(plugin, {"transformer_cls_names_to_wrap": blocks or None}):
        model = fsdp_utils.fsdp2_prepare_model(accelerator, model.requires_grad_(False))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(name) in trainable)
    return model


REFERENCE_MODEL = Patch(
    id="trl-reference-model",
    fixes="trl's reference model works under FSDP2",
    symptom="KeyError: True in trl's prepare_fsdp, or a reference model that is wrong or fills the memory",
    needs=("safe-fsdp2-units", "ram-efficient-buffers", "ram-efficient-ties"),
    cause="""
        trl shards the reference model of GRPO, RLOO and DPO by itself, and not as accelerate shards the trained
        model. Before 0.29 it hands FSDP2's settings to FSDP1. Since then it makes the whole model one FSDP2 unit and
        skips the broadcast that RAM-efficient loading counts on, so ranks that loaded nothing keep empty shards. This
        patch has accelerate shard it. Delete it when trl's `prepare_fsdp` does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"trl": Range(), "accelerate": Range()},
    targets=(Wrap("trl.models.utils", "prepare_fsdp", prepare_fsdp, optional=True),),
    upstream="https://github.com/huggingface/trl/issues/4854",
)
