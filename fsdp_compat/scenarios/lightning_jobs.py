"""Lightning trains, validates, checkpoints and resumes a model with an unused layer, beside one process."""

import os
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


def job(fsdp: int, *flags: str) -> str:
    """FSDP1 is FSDPStrategy, and FSDP2 ModelParallelStrategy.

    Flags: lora, sharded (files), compiled, all-used, own-prefix (the module adds torch.compile's prefix as it loads).
    """
    import lightning
    from lightning.pytorch import strategies

    rig.start()
    batch, launched = toys.lm_batch(2 * rig.world()), dict(os.environ)

    def build() -> Any:
        model = toys.llama(tied=True)
        model = toys.lora(model) if "lora" in flags else model
        if "all-used" not in flags:
            model.spare = torch.nn.Linear(8, 8)
        return model

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = build()

        def configure_model(self) -> None:
            if fsdp == 2 and not hasattr(self.model, "reshard"):
                jobs.shard(2, self.model)
                if "compiled" in flags:
                    torch._dynamo.config.disable = True  # the wrapper and its names matter here, and tracing is slow
                    self.model = torch.compile(self.model, backend="eager")

        def training_step(self, rows: toys.Batch) -> Any:
            return self.model(**rows).loss

        def validation_step(self, rows: toys.Batch) -> None:
            self.model.generate(input_ids=rows["input_ids"], max_new_tokens=2 + rig.rank())

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], **reference.ADAM)

    class AddsPrefix(Module):
        def load_state_dict(self, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            renamed = {key.replace("model.", "model._orig_mod.", 1): value for key, value in state.items()}
            return super().load_state_dict(renamed, *args, **kwargs)

    class OnAnyDevice(strategies.FSDPStrategy):  # Lightning's own class insists on a GPU
        def _setup_model(self, model: Any) -> Any:
            return jobs.shard(1, model, use_orig_params=True)

    def fit(epochs: int, checkpoint: Any = None) -> Any:
        strategy = strategies.ModelParallelStrategy(rig.world(), 1, save_distributed_checkpoint="sharded" in flags)
        if fsdp == 1:
            strategy = OnAnyDevice(state_dict_type="sharded" if "sharded" in flags else "full")
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator=rig.device().type, devices=rig.world(), strategy=strategy, max_epochs=epochs, **quiet
        )
        loader = torch.utils.data.DataLoader(toys.rows_of(batch), batch_size=2)
        trainer.fit(AddsPrefix() if "own-prefix" in flags else Module(), loader, loader, ckpt_path=checkpoint)
        os.environ.update(launched)  # Lightning takes these away
        return trainer

    want = {f"model.{name}": value for name, value in reference.weights(reference.adam(build(), batch)).items()}
    fit(2).save_checkpoint(rig.scratch() / "two.ckpt")
    return reference.expect_weights(fit(4, rig.scratch() / "two.ckpt").strategy.model, want)
