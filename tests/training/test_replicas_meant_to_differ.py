"""Right jobs with the facts of replicas that were seeded apart by mistake, which are therefore left to `verify`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs

pytestmark = pytest.mark.long


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        (loss := model(torch.ones(2, 4, device=rig.device())).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss


def ensemble_under_a_hook():
    """Each rank trains its own member, so the hook sends nothing."""
    rig.start()
    torch.manual_seed(rig.rank())
    alone = nn.Linear(4, 4).to(rig.device())
    model = jobs.shard(1, copy.deepcopy(alone), sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
    model.register_comm_hook(None, lambda state, gradient: None)
    torch.testing.assert_close(train(model), train(alone))


def own_noise_in_a_buffer():
    """Each rank adds its own noise to its inputs."""
    rig.start()
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    noise = torch.randn(4, generator=torch.Generator().manual_seed(rig.rank()))
    model.register_buffer("noise", noise.clone())
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + module.noise)
    model = jobs.shard(2, model, mesh=rig.mesh(rig.world(), 1))
    train(model)
    assert model.noise.cpu().equal(noise)


@pytest.mark.parametrize("disabled", ["", "all"])
@pytest.mark.parametrize("job", [ensemble_under_a_hook, own_noise_in_a_buffer])
def test_it_stays_right(on_ranks, job, disabled):
    on_ranks(job, env={"FSDP_COMPAT_DISABLE": disabled})
