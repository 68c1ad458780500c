"""Units that run before their root, that lie in two models, or that return a container with operators of its own."""

import copy
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference
from tests.differential.gauges import Gauges


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, side="left"):
        return x + getattr(self, side)(x).tanh()


class Net(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.second, self.head = first, Fork(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.second(self.first(x))).square().mean()


def train(model, loss_of, steps):
    """Every rank has the same batch, so one process is the reference."""
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.eye(8, device=rig.device())
    for step in range(steps):
        loss_of(model, x, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def expect_as_alone(fsdp, alone, loss_of, **options):
    model = jobs.shard(fsdp, copy.deepcopy(alone), Fork, **options)
    train(model, loss_of, steps=2)
    train(alone.to(rig.device()), loss_of, steps=2)
    reference.expect_weights(model, alone)


def unit_before_root():
    def loss_of(model, x, step):
        return model.first(x, "right").square().mean() + model(x)

    rig.start()
    torch.manual_seed(0)
    expect_as_alone(1, Net(Fork()), loss_of, use_orig_params=True)


def test_weights_that_only_a_call_before_the_root_uses_are_trained(on_ranks):
    on_ranks(unit_before_root)


def models_share_a_unit():
    def loss_of(pair, x, step):
        totals.append(gauges.collectives)
        return pair[step % 2](x)

    rig.start()
    gauges, totals = Gauges(), []
    gauges.start()
    shared = FSDP(Fork(), device_id=rig.device())
    pair = nn.ModuleList(FSDP(Net(shared), device_id=rig.device()) for _ in range(2))
    train(pair, loss_of, steps=13)
    return totals[-1] - totals[-3]


def test_two_models_that_share_a_unit_settle_at_stocks_collectives(on_ranks):
    stock, patched = (on_ranks(models_share_a_unit, env={"FSDP_COMPAT_DISABLE": off}) for off in ("all", ""))
    assert patched == stock


class Sums(NamedTuple):
    loss: torch.Tensor

    def __radd__(self, other):
        return self if other == 0 else Sums(self.loss + other.loss)


class Summing(Net):
    def forward(self, x):
        return Sums(super().forward(x))


def output_that_adds_up():
    rig.start()
    torch.manual_seed(0)
    expect_as_alone(1, Summing(Fork()), lambda model, x, step: model(x).loss)


def test_an_outputs_own_operators_do_not_run(on_ranks):
    on_ranks(output_that_adds_up)
