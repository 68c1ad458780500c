"""Weights that are drawn into offloaded shards must not repeat across ranks or layers, and replicas must agree."""

import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp

from fsdp_compat import rig
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.scenarios import jobs, reference
from fsdp_compat.scenarios.case import FSDP2, Case


def draw(replicas: int) -> str:
    rig.start()
    torch.manual_seed(0)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    mesh = rig.mesh(replicas, rig.world() // replicas) if replicas > 1 else rig.mesh()
    jobs.shard(2, model, nn.Linear, mesh=mesh, offload_policy=torch_fsdp.CPUOffloadPolicy())
    model.to_empty(device="cpu")
    for layer in model:
        layer.reset_parameters()
    rows = torch.cat(list(reference.weights(model).values()))
    rig.expect(all(map(rows.equal, from_every_rank(rows))), "the replicas differ")
    distinct = len(rows.unique(dim=0))
    return rig.expect(distinct == len(rows), f"{distinct} of {len(rows)} rows of weights are distinct")


REPEATS = "of 48 rows"
CASES = [
    Case(draw, (1,), fails_with=REPEATS, proven_on=("latest", "v4.57"), needs=FSDP2, needs_device=True),
    Case(draw, (2,), fails_with=REPEATS, proven_on=("latest",), needs=FSDP2, needs_device=True, ranks=4),
]
