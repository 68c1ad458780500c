"""Writes to some rows of a sharded weight must give what they give on one process."""

import copy
from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference
from fsdp_compat.scenarios.case import FSDP2, Case


@torch.no_grad()
def _through_views(weight: Any) -> None:
    weight[2:9].mul_(2)
    nn.init.constant_(weight[-3:], 5.0)
    weight.data[1:4][1].zero_()


@torch.no_grad()
def _in_every_way(weight: Any) -> None:
    weight[2].fill_(0)
    weight.data[9].data.add_(1)
    weight[3, 1:].neg_()
    weight[10][1:].add_(1)
    weight[10][0] = 2.0
    weight[0] = 7.0
    weight[4:6] += 1
    weight[[1, 8]] = torch.arange(4.0, device=rig.device())
    weight[7] = weight[6]
    weight[:, 1] = 3.0
    weight.narrow(0, 5, 3).mul_(0.5)
    for at, part in enumerate(weight.chunk(3)):
        part.add_(at)


def write(how: str, replicas: int = 1) -> str:
    rig.start()
    torch.manual_seed(0)
    alone = nn.Embedding(11, 4).to(rig.device())
    mesh = rig.mesh(replicas, rig.world() // replicas) if replicas > 1 else rig.mesh()
    model = jobs.shard(2, copy.deepcopy(alone), nn.Embedding, mesh=mesh)
    for one in (alone, model):
        {"views": _through_views, "all": _in_every_way}[how](one.weight)
    return reference.expect_weights(model, alone)


def padding_row() -> str:
    rig.start()
    with torch.device("meta"):
        model = nn.Embedding(11, 4, padding_idx=7)
    jobs.shard(2, model, nn.Embedding).to_empty(device=rig.device()).reset_parameters()
    zero = [at for at, row in enumerate(reference.weights(model)["weight"]) if not row.any()]
    return rig.expect(zero == [7], f"the rows that are zero are {zero}")


LOST = "weights differ|sharding strategy|got mixed"
CASES = [
    Case(padding_row, fails_with=r"zero are \[\]|sharding strategy", proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(write, ("views",), fails_with=LOST, proven_on=("latest", "v5.6"), needs=FSDP2),
    Case(write, ("all",), fails_with=LOST, proven_on=("latest", "v4.57", "v5.6"), needs=FSDP2, ranks=3),
    Case(write, ("all", 2), fails_with=LOST, proven_on=("latest",), needs=FSDP2, ranks=4),
]
