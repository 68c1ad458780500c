"""A small model, and ways to run one script on it with and without FSDP, for tests of users' habits."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys

IDS = toys.tokens(4, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.blocks = nn.Embedding(128, 16), nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(16, 4)

    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def forward(self, ids, **unused):
        return self.head(self.body(self.table(ids))).float().square().mean()


def mine():
    return IDS.chunk(rig.world())[rig.rank()]


def shard(fsdp, model, keeps=False, **options):
    if fsdp == 1:
        strategy = ShardingStrategy.SHARD_GRAD_OP if keeps else ShardingStrategy.FULL_SHARD
        return jobs.shard(1, model, Block, **{"use_orig_params": True, "sharding_strategy": strategy} | options)
    return jobs.shard(2, model, Block, **{"reshard_after_forward": False} if keeps else {}, **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, ids, steps=2, optimizer=None, **arguments):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        model(ids, **arguments).backward()
        optimizer.step()
        optimizer.zero_grad()


def evaluate(model, ids):
    with torch.no_grad():
        return model(ids)


def expect_alike(fsdp, make, script, **options):
    """The script gets a model and its rows."""
    rig.start()
    script(alone := make(), IDS)
    script(model := shard(fsdp, make(), **options), mine())
    reference.expect_weights(model, alone, tolerance=2e-5)


def collectives():
    """How many this rank has started so far."""
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


def case(job, *args, stack="latest"):
    return pytest.param(job, args, id="-".join([job.__name__, *map(str, args)]), marks=pytest.mark.stacks(stack))


def expect_right_both_ways(on_ranks, job, args):
    for disabled in ("all", ""):
        on_ranks(job, *args, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)
