"""Edits of gathered weights must last, as they do on one process."""

import copy
from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case

STEPS = 6  # past the passes in which every unit is watched


class EditingBlock(nn.Module):
    def __init__(self, edit: str) -> None:
        super().__init__()
        self.table = nn.Embedding(5, 7, max_norm=1.0 if edit == "max-norm" else None)
        self.proj, self.gain = nn.Linear(7, 7), nn.Parameter(torch.ones(7))
        self.edit, self.calls = edit, 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.edit == "clamp":
            self.proj.weight.data.clamp_(-0.1, 0.1)
        elif self.edit == "late-clamp":  # it changes no value at first
            self.gain.data.clamp_(min=0.0 if self.calls < 4 else 1.5)
        elif self.edit == "assign":
            self.proj.weight.data = self.proj.weight.data.clamp(-0.1, 0.1)
        elif self.edit == "first-pass" and not self.calls:
            self.gain.data.fill_(0.25)
        self.calls += 1
        return x + self.gain * self.proj(x + self.table(torch.arange(5, device=x.device)).sum(0)).tanh()


class EditingNet(nn.Module):
    def __init__(self, edit: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(EditingBlock(edit), EditingBlock(edit)), nn.Linear(7, 3)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.head(self.blocks(x)).float().square().mean()}


def train(model: Any, batch: toys.Batch, steps: int = STEPS) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def start(edit: str) -> tuple[Any, Any, toys.Batch]:
    rig.start()
    model = EditingNet(edit)
    return model, copy.deepcopy(model).to(rig.device()), {"x": torch.randn(2 * rig.world(), 7)}


def in_forward(fsdp: int, edit: str) -> str:
    model, alone, batch = start(edit)
    train(alone, toys.on_device(batch))
    model = jobs.shard(fsdp, model, EditingBlock)
    train(model, toys.mine(batch))
    return reference.expect_weights(model, alone)


def after_evaluation() -> str:
    model, alone, batch = start("none")
    for one, rows in ((alone, toys.on_device(batch)), (jobs.shard(2, model, EditingBlock), toys.mine(batch))):
        train(one, rows)
        with torch.no_grad():
            for _ in range(STEPS):
                one(**rows)
        for parameter in one.parameters():
            parameter.data.mul_(0.5)
        train(one, rows, steps=1)
    return reference.expect_weights(model, alone)


WRONG = "wrong: .*weights differ"
CASES = [
    Case(in_forward, (1, "clamp"), fails_with=WRONG, proven_on=("latest", "v4.57", "v4.44")),
    Case(in_forward, (1, "late-clamp"), fails_with=WRONG, proven_on=("latest",), ranks=3),
    Case(in_forward, (1, "first-pass"), fails_with=WRONG, proven_on=("latest",)),
    Case(in_forward, (2, "clamp"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2, ranks=3),
    Case(in_forward, (2, "assign"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(in_forward, (2, "max-norm"), fails_with=WRONG, proven_on=("latest",), needs=FSDP2),
    Case(after_evaluation, fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2),
]
