"""A layer keeps frozen integer codes as a parameter, beside a scale that trains."""

from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import small_models
from fsdp_compat.scenarios.case import FSDP2, Case


class Coded(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randint(1000, 1004, (7, 8), dtype=torch.int32), requires_grad=False)
        self.mask = nn.Parameter(torch.arange(7) > 0, requires_grad=False)
        self.scale = nn.Parameter(torch.full((7,), 0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ (self.codes - 1000).to(x.dtype).T * self.mask * self.scale  # bf16 cannot tell these codes apart


def coded(form: str) -> str:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    rig.start()
    torch.manual_seed(0)
    options: dict[str, Any] = {"reshard_after_forward": 2} if form == "resharded" else {}
    if form == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return small_models.expect_same_training(
        nn.Sequential(nn.Linear(8, 8), Coded()),
        lambda model: small_models.shard(*model, model, **options),
        tolerance=5e-3 if form == "bf16" else 1e-4,
    )


FAILS, OLD = "can require gradients", ("v5.17", "v4.57")
CASES = [
    Case(coded, ("bf16",), fails_with=FAILS, proven_on=OLD, needs=FSDP2),
    Case(coded, ("resharded",), fails_with=FAILS, proven_on=OLD, needs=FSDP2, ranks=4),
]
