"""An offloaded model that is moved to the device, as before its weights go to a sampler, saves and trains on."""

import copy

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, small_models
from fsdp_compat.scenarios.case import FSDP2, Case


def moved(when: str) -> str:
    from torch.distributed.fsdp import CPUOffloadPolicy

    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 4))
    want = copy.deepcopy(model).to(rig.device())
    small_models.train(want, small_models.sgd(want), range(3), is_sharded=False)

    small_models.shard(*model, model, offload_policy=CPUOffloadPolicy())
    optimizer = small_models.sgd(model)
    if when == "first":
        model.to(rig.device())
    model(small_models.rows(0, is_sharded=True)).square().mean().backward()
    model.to(rig.device())
    model.state_dict()
    optimizer.step()
    optimizer.zero_grad()
    small_models.train(model, optimizer, range(1, 3), is_sharded=True)
    return reference.expect_weights(model, want)


FAILS = "Attempted to set the storage|found at least two devices|should be materialized on CPU"
CASES = [
    Case(moved, (when,), fails_with=FAILS, proven_on=("latest", "v4.57"), needs=FSDP2, needs_device=True)
    for when in ("later", "first")
]
