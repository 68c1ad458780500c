"""A checkpoint around FSDP2 units recomputes them as they first ran."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use
from fsdp_compat.scenarios.case import FSDP2, Case
from fsdp_compat.scenarios.uneven_use import WIDTH, Expert, Mixture


class Looped(nn.Module):
    """Its layer gets fp32 inputs, whatever the weights' dtype."""

    def __init__(self, rounds: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.rounds = Mixture(), rounds

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        for _ in range(self.rounds):
            x = checkpoint(self.layer, x.float(), [0, 1], use_reentrant=False)
        return {"loss": x.float().square().mean()}


def step(rounds: int, *flags: str) -> str:
    rig.start()
    model = Looped(rounds)
    batch = {"x": torch.randn(2, WIDTH)}
    want = reference.sgd(model, batch)
    model = jobs.shard(2, model, Mixture, Expert, **uneven_use.options(2, flags))
    model(**toys.mine(batch))["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, want, tolerance=5e-3 if flags else 1e-5)


CASES = [
    Case(step, (1, "bf16"), fails_with="same dtype|different metadata", proven_on=("v4.57", "v4.45"), needs=FSDP2),
    Case(step, (2,), fails_with="mixed torch.Tensor and DTensor", proven_on=("v4.57",), needs=FSDP2),
]
