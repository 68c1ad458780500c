"""A stage that is a ModuleList with a forward becomes a unit. A plain list is still refused."""

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import small_models
from fsdp_compat.scenarios.case import FSDP2, Case


class ListStage(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self:
            x = layer(x).tanh()
        return x


def stage() -> str:
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(ListStage([nn.Linear(8, 8), nn.Linear(8, 8)]), nn.Linear(8, 4))
    figure = small_models.expect_same_training(model, lambda model: small_models.shard(*model, model))
    try:
        small_models.shard(nn.ModuleList([nn.Linear(8, 8)]))
    except ValueError:
        return figure
    return rig.expect(False, "a list without a forward was sharded")


CASES = [Case(stage, fails_with="does not support containers", proven_on=("v5.17", "v4.57"), needs=FSDP2)]
