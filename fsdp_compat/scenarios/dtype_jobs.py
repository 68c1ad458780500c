"""A model whose blocks mix dtypes, and a training loop to compare it with one process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import reference


class Gated(nn.Module):
    """It keeps one vector in fp32, whatever the dtype of its layer."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.mix, self.gate = nn.Linear(7, 7, dtype=dtype), nn.Parameter(torch.ones(7))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mix(x.to(self.mix.weight.dtype)).float().tanh() * self.gate


def gated(dtype: torch.dtype) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(Gated(dtype), Gated(dtype))


def rows(*shape: int) -> torch.Tensor:
    """Every rank gets the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(rig.device())


def bf16_policy() -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def train(model: Any, x: torch.Tensor, before_step: Callable[[Any, int], object] = lambda *_: None) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in range(2):
        before_step(model, step)
        (model(x).float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def expect_each_update(model: Any, want: Any, start: Any) -> str:
    """A small tensor's update must be right too, to within bf16's rounding, and no weight may change its dtype."""
    got, wanted, before = map(reference.weights, (model, want, start))
    rig.expect(all(got[name].dtype == wanted[name].dtype for name in wanted), "a weight has changed its dtype")
    moved = {name: (tensor.float() - before[name]).norm() for name, tensor in wanted.items()}
    worst = max((got[name].float() - wanted[name]).norm() / moved[name] for name in wanted if moved[name])
    return rig.expect(worst < 0.1, f"an update differs from one process by {worst:.1%}")
