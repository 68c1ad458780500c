"""Shards a Trainer's model ahead of `train`, as `train` would."""

from fsdp_compat.engine.library_types import Trainer
from fsdp_compat.engine.overriding import ordinary_tensors
from fsdp_compat.fsdp.units import is_sharded


def uses_fsdp(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled and trainer.accelerator.distributed_type == "FSDP"


def has_yet_to_shard(trainer: Trainer) -> bool:
    return uses_fsdp(trainer) and not is_sharded(trainer.model_wrapped) and not is_sharded(trainer.model)


def shard(trainer: Trainer) -> None:
    import torch
    import transformers.trainer as library

    accelerator, model = trainer.accelerator, trainer.model
    trainer._set_signature_columns_if_needed()  # from the model's own `forward`
    with ordinary_tensors():
        if getattr(accelerator, "is_fsdp2", False):
            # accelerate points the optimizer at the shards, and may refuse to go without one.
            optimizer = trainer.optimizer or torch.optim.SGD(model.parameters(), lr=0.0)
            model, _ = accelerator.prepare(model, optimizer)
            accelerator._optimizers.pop()
        else:
            if hasattr(trainer, "_fsdp_qlora_plugin_updates"):
                trainer._fsdp_qlora_plugin_updates()
            elif hasattr(library, "update_fsdp_plugin_peft") and library._is_peft_model(model):
                library.update_fsdp_plugin_peft(model, accelerator)
            model = accelerator.prepare(model)
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = model
