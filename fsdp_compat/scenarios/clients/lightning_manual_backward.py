"""A GAN whose `training_step` steps two optimizers in turn ends with one process's weights."""

from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, uneven_use
from fsdp_compat.scenarios.case import Case


def gan(*flags: str) -> str:
    """Flags: blocks (the root has no weights), toggled, by-module (`zero_grad`), and `uneven_use.options`'s."""
    import lightning
    from lightning.pytorch.strategies import FSDPStrategy

    def half() -> nn.Module:
        return nn.ModuleDict({"body": nn.Sequential(nn.Linear(4, 8), nn.Tanh()), "head": nn.Linear(8, 4)})

    class Gan(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.maker, self.judge, self.automatic_optimization = half(), half(), False

        def losses(self, rows: torch.Tensor) -> Any:
            made = self.maker.head(self.maker.body(rows))
            yield self.judge.head(self.judge.body(made)).square().mean()
            made = self.maker.head(self.maker.body(rows))
            made = made.detach() if "toggled" in flags else made  # otherwise zero_grad has more to drop
            yield (self.judge.head(self.judge.body(made)) - self.judge.head(self.judge.body(rows)) - 1).square().mean()

        def training_step(self, rows: torch.Tensor) -> Any:
            losses = self.losses(rows)
            for optimizer, part in zip(self.optimizers(), (self.maker, self.judge), strict=True):
                if "toggled" in flags:
                    self.toggle_optimizer(optimizer)
                loss = next(losses)
                if "toggled" not in flags:
                    (part if "by-module" in flags else optimizer).zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                if "toggled" in flags:
                    optimizer.zero_grad()
                    self.untoggle_optimizer(optimizer)
            return loss

        def validation_step(self, rows: torch.Tensor) -> None:
            next(self.losses(rows))

        def configure_optimizers(self) -> Any:
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.maker, self.judge)]

    class GanOnAnyDevice(FSDPStrategy):  # Lightning's own class insists on a GPU
        def _setup_model(self, model: Any) -> Any:
            return jobs.shard(
                1, model, nn.Linear if "blocks" in flags else nn.Sequential, **uneven_use.options(1, flags)
            )

    rig.start()
    alone, rows = Gan(), torch.randn(2 * rig.world(), 4)
    for _ in range(3):
        for optimizer, loss in zip(alone.configure_optimizers(), alone.losses(rows), strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator=rig.device().type, devices=rig.world(), strategy=GanOnAnyDevice(), max_epochs=3, **quiet
    )
    loader: Any = torch.utils.data.DataLoader(list(rows), batch_size=2)
    trainer.fit(Gan(), loader, loader)
    return reference.expect_weights(trainer.strategy.model, alone, tolerance=5e-3 if "bf16" in flags else 1e-4)


NEEDS = {"lightning": Range("2")}
CASES = [
    Case(gan, fails_with="Expects `BACKWARD_PRE`", proven_on=("clients",), needs=NEEDS),
    Case(gan, ("blocks", "toggled"), fails_with="wrong: .*weights|in states", proven_on=("clients",), needs=NEEDS),
]
