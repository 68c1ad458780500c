"""A model with every kind of tie, and the check that it trains as on one process after meta init."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, toys
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER

BROADCASTS_DIFFER = f"{COLLECTIVES_DIFFER}|weights differ"


class MetaBlock(nn.Module):
    def __init__(self, scale: torch.Tensor) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)
        self.down.weight = self.up.weight
        self.register_buffer("scale", scale)  # one buffer for all blocks

    def reset_parameters(self) -> None:
        self.scale.fill_(float("nan"))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(self.up(hidden).tanh()) * self.scale


class Tangle(nn.Module):
    """Ties within each block, a three-way tie in the root, and a buffer that the units share."""

    _no_split_modules = ["MetaBlock"]

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        scale = torch.rand(8)
        self.embedding = nn.Embedding(toys.VOCAB, 8)
        self.blocks = nn.ModuleList(MetaBlock(scale) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(8, toys.VOCAB) for _ in range(2))
        for head in self.heads:
            head.weight = self.embedding.weight

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.heads[0](hidden) + self.heads[1](hidden)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def build(name: str) -> Any:
    return Tangle() if name == "tangle" else toys.llama(tied=True)


def to_empty(module: nn.Module) -> None:
    module.to_empty(device=rig.device(), recurse=False)


def two_by_two() -> dict[str, Any]:
    """FSDP1's options for two replicas of two shards."""
    shards, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "process_group": (shards, replicas)}


def expect_tied_training(model: Any, name: str) -> str:
    """An untied copy would get only its own part of the gradient, so two steps tell."""
    batch = toys.lm_batch(2 * rig.world())
    want = reference.sgd(build(name), batch, steps=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(**toys.mine(batch))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return reference.expect_weights(model, want)
