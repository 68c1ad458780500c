"""What a unit writes into a list or dict must reach the next unit and the script, and train the weights behind it."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference
from fsdp_compat.scenarios.case import BF16, FSDP2, Case


@dataclasses.dataclass
class Passage:
    last: Any
    depth: int = 0


class Noting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.gate = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: torch.Tensor, passage: Passage, shared: tuple[Any, Any]) -> torch.Tensor:
        notes, penalties = shared
        y = self.mix(x + passage.last).tanh()
        output = y + notes.setdefault("first", y)
        passage.last, passage.depth = y, passage.depth + 1
        penalties["gate"].append(self.gate(y).float().square().mean())  # its gradient comes ahead of the output's
        return output


class NotingStack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Noting() for _ in range(3))

    def forward(self, x: torch.Tensor, penalties: dict[str, list[Any]]) -> torch.Tensor:
        notes: dict[str, Any] = {}
        passage = Passage(x)
        for block in self.blocks:
            x = block(x, passage, shared=(notes, penalties))
        return x.float().square().mean() * passage.depth


def _step(model: Any) -> None:
    rows = torch.linspace(-1, 1, 64, device=rig.device()).view(4, 16)
    penalties = {"gate": [torch.zeros((), device=rig.device())]}
    (model(rows, penalties) + sum(penalties["gate"])).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def blocks_take_notes(fsdp: int, precision: str) -> str:
    rig.start()
    torch.manual_seed(0)
    start = NotingStack()
    _step(want := copy.deepcopy(start).to(rig.device()))
    options: dict[str, Any] = {}
    if precision != "fp32" and fsdp == 2:
        options["mp_policy"] = torch_fsdp.MixedPrecisionPolicy(torch.bfloat16)
    elif precision != "fp32":
        options["mixed_precision"] = torch_fsdp.MixedPrecision(torch.bfloat16, cast_forward_inputs=precision == "each")
    _step(model := jobs.shard(fsdp, copy.deepcopy(start), Noting, **options))
    return reference.expect_updates(model, want, start)


LOST = "updates differ|setStorage"
CASES = [
    Case(blocks_take_notes, (2, "fp32"), fails_with=LOST, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(blocks_take_notes, (2, "bf16"), fails_with=LOST, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(blocks_take_notes, (1, "bf16"), fails_with=LOST, proven_on=("latest",), needs=BF16),
    Case(blocks_take_notes, (1, "each"), fails_with=LOST, proven_on=("latest",), needs=BF16),
]
