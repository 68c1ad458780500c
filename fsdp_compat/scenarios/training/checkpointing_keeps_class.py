"""A model that asks for its blocks' class, and sets their attributes, trains with checkpointing as alone."""

from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


class Shifted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.gain, self.runs = nn.Linear(8, 8), 0.0, 0

    def forward(self, hidden: torch.Tensor, shift: Any = 0.0) -> torch.Tensor:
        self.runs += 1
        return hidden + self.gain * self.linear(hidden + shift).tanh()


class SortsItsLayers(nn.Module):
    _no_split_modules = ("Shifted",)

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(8, 8), Shifted(), nn.Tanh(), Shifted(), nn.Linear(8, 1)])

    def forward(self, hidden: torch.Tensor, shift: torch.Tensor) -> toys.Batch:
        for layer in self.layers:
            if isinstance(layer, Shifted):
                layer.gain = 0.5
                hidden = layer(hidden, shift)
            else:
                hidden = layer(hidden)
        return {"loss": hidden.square().mean()}


def train(fsdp: int) -> str:
    jobs.launch(fsdp, activation_checkpointing=True)
    model = SortsItsLayers()
    batch = {name: torch.randn(2 * rig.world(), 8) for name in ("hidden", "shift")}
    want, block = reference.sgd(model, batch, steps=2), model.layers[1]
    accelerator, model, optimizer = jobs.prepare(model)
    for _ in range(2):
        accelerator.backward(model(**toys.mine(batch))["loss"])
        optimizer.step()
        optimizer.zero_grad()
    figure = reference.expect_weights(model, want)
    rig.expect(block.runs == 4, f"a checkpointed block ran {block.runs} times in two steps")
    rig.expect(model.state_dict().keys() == want.state_dict().keys(), "the state dict has other keys")
    return figure


# Earlier releases checkpoint a block's children under FSDP2, and leave the block in its place.
WRAPS_BLOCKS = FSDP2_ACCELERATE | {"accelerate": Range("1.15")}
CASES = [
    Case(train, (1,), fails_with="wrong: .*weights", proven_on=("latest", "v4.57")),
    Case(train, (2,), fails_with="wrong: .*weights", proven_on=("latest",), needs=WRAPS_BLOCKS),
]
