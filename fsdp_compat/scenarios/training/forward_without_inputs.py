"""A model whose forward takes nothing trains."""

import copy

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, small_models
from fsdp_compat.scenarios.case import Case


class Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(4, 8))

    def forward(self) -> torch.Tensor:
        return self.left @ self.right


def factors(fsdp: int) -> str:
    rig.start()
    torch.manual_seed(0)
    want = Factors().to(rig.device())
    model = jobs.shard(fsdp, copy.deepcopy(want), nn.Linear)
    for each in (want, model):
        optimizer = small_models.sgd(each)
        for _ in range(2):
            each().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return reference.expect_weights(model, want)


CASES = [Case(factors, (1,), fails_with="tuple index out of range", proven_on=("v4.44", "v4.45"))]
