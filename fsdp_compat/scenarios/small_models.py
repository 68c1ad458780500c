"""Trains a model of a few layers twice: on one process, and sharded by hand."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import reference

WIDTH = 8


def shard(*modules: Any, **options: Any) -> None:
    """Call `fully_shard` on each in turn."""
    from torch.distributed.fsdp import fully_shard

    options.setdefault("mesh", rig.mesh())
    for module in modules:
        fully_shard(module, **options)


def rows(seed: int, is_sharded: bool) -> torch.Tensor:
    """A step's whole batch, or this rank's part of it."""
    whole = torch.randn(2 * rig.world(), WIDTH, generator=torch.Generator().manual_seed(seed)).to(rig.device())
    return whole.chunk(rig.world())[rig.rank()] if is_sharded else whole


def train(model: Any, optimizer: Any, steps: range, is_sharded: bool) -> None:
    for step in steps:
        model(rows(step, is_sharded)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def sgd(model: Any) -> Any:
    return torch.optim.SGD(model.parameters(), lr=0.1)


def expect_same_training(
    model: Any, wrap: Callable[[Any], object], optimizer: Callable[[Any], Any] = sgd, tolerance: float = 1e-4
) -> str:
    """`wrap` shards the model in place."""
    want = copy.deepcopy(model).to(rig.device())
    train(want, optimizer(want), range(3), is_sharded=False)
    wrap(model)
    train(model, optimizer(model), range(3), is_sharded=True)
    return reference.expect_weights(model, want, tolerance=tolerance)
