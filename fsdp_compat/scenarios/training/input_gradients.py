"""Gradient penalties, forces from an energy and adversarial inputs train as on one process."""

import concurrent.futures
import contextlib
import copy
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.scenarios import habits, reference, toys
from fsdp_compat.scenarios.case import BF16, FSDP2, READS_SHARD, Case


class EnergyBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(self.up(hidden).tanh())


class Energy(nn.Module):
    def __init__(self, flags: tuple[str, ...]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1, bias=False)
        self.blocks = nn.ModuleList(EnergyBlock() for _ in range(3))
        self.blocks[1].requires_grad_("frozen" not in flags)
        self.recomputes = "checkpointed" in flags

    def forward(self, points: torch.Tensor, derivatives: int = 0) -> torch.Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() or derivatives > 0):
            points = points.detach().requires_grad_() if derivatives else points
            hidden = self.first(points)
            for block in self.blocks:
                hidden = checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
            result = self.last(hidden).float()
            for _ in range(derivatives):
                result = slope(result, points, self.training)
        return result


def slope(value: torch.Tensor, points: torch.Tensor, create_graph: bool = True) -> torch.Tensor:
    return torch.autograd.grad(value.sum(), points, create_graph=create_graph)[0]


def penalty(model: Any, points: torch.Tensor) -> torch.Tensor:
    """R1: one pass gives the loss and the penalty."""
    score = model(points.requires_grad_())
    return score.square().mean() + slope(score, points).square().mean()


def critic(model: Any, points: torch.Tensor) -> torch.Tensor:
    """WGAN-GP: the penalty has a pass of its own, between two others."""
    real, mixed = model(points), (points / 2).requires_grad_()
    steepness = slope(model(mixed), mixed).norm(dim=1)
    return (model(-points) - real).mean() / 4 + (steepness - 1).square().mean()


def in_gpu_order(model: Any, points: torch.Tensor) -> torch.Tensor:
    """A GPU's backward thread numbers its nodes anew, so the new graph runs after the other passes' graphs."""
    mixed = (points / 2).requires_grad_()
    score = model(mixed)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        steepness = thread.submit(slope, score, mixed).result()
    return steepness.square().mean() + model(points.requires_grad_()).square().mean()


def forces(model: Any, points: torch.Tensor) -> torch.Tensor:
    return (model(points, derivatives=1) - points).square().mean()


def curvature(model: Any, points: torch.Tensor) -> torch.Tensor:
    return (model(points, derivatives=2) - points).square().mean()


def third_order(model: Any, points: torch.Tensor) -> torch.Tensor:
    return (slope(slope(model(points.requires_grad_()), points), points) - points).square().mean()


def adversarial(model: Any, points: torch.Tensor) -> torch.Tensor:
    clean = model(points)
    push = slope(model(points.requires_grad_()), points, create_graph=False)
    return (clean.square() + model(points.detach() + push).square()).mean() / 2


def train(fsdp: int, loss: str, *flags: str) -> str:
    """Besides `habits`' flags: accumulate, no-sync, frozen, checkpointed, and validate for forces."""
    habits.start(fsdp, flags)
    start = Energy(flags).to(rig.device())
    alone, batches = copy.deepcopy(start), 2 if {"accumulate", "no-sync"} & set(flags) else 1
    model, optimizer = habits.sharded(fsdp, copy.deepcopy(start), flags, EnergyBlock)
    points = torch.randn(3, batches, 4 * rig.world(), 4, generator=torch.Generator().manual_seed(1))
    for net, steps in ((alone, torch.optim.SGD(alone.parameters(), lr=0.1)), (model, optimizer)):
        for step in points:
            for number, rows in enumerate(step):
                rows = rows.to(rig.device(), copy=True) if net is alone else toys.mine({"rows": rows})["rows"].clone()
                with unreduced(net) if "no-sync" in flags and net is model and not number else contextlib.nullcontext():
                    value = globals()[loss](net, rows)
                    if not number:
                        steps.zero_grad()
                    (value / batches).backward()
            steps.step()
            if "validate" in flags:
                with torch.no_grad():
                    net.eval()(rows, derivatives=1)
                net.train()
    if "bf16" in flags:
        return reference.expect_updates(model, alone, start)
    return reference.expect_weights(model, alone)


def unreduced(model: Any) -> Any:
    if hasattr(model, "no_sync"):
        return model.no_sync()
    model.set_requires_gradient_sync(False)
    stack = contextlib.ExitStack()
    stack.callback(model.set_requires_gradient_sync, True)
    return stack


FAILS, MAIN = f"{READS_SHARD}|wrong: .*weights", ("latest", "v4.57")
CASES = [
    Case(train, (2, "penalty", "accumulate"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2),
    Case(train, (2, "forces", "bf16", "validate"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2, ranks=3),
    Case(train, (1, "critic", "bf16", "no-sync"), fails_with=f"{FAILS}|_saved_grad_shard", proven_on=MAIN, needs=BF16),
    Case(train, (1, "forces"), fails_with="wrong: .*weights", proven_on=MAIN),
    Case(train, (1, "adversarial", "flat", "accumulate"), fails_with="wrong: .*weights", proven_on=MAIN),
]
