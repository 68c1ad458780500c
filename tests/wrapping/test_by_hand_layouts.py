"""Late ties, containers and shared submodules on other meshes, and under accelerate."""

import copy

import pytest
import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, reference, small_models
from fsdp_compat.scenarios.wrapping.container_units import ListStage

pytestmark = [pytest.mark.long, pytest.mark.stacks("latest", "v5.17", "v4.57")]


def tied_late_with_replicas():
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 1), nn.Linear(1, 8), nn.Linear(8, 1))  # one rank of each replica has no row
    model[2].weight = model[0].weight

    def wrap(model):
        model[2].weight = nn.Parameter(torch.zeros(1, 8))
        small_models.shard(*model, model, mesh=rig.mesh(2, 2))
        model[2].weight = model[0].weight

    return small_models.expect_same_training(model, wrap)


def test_a_late_tie_with_an_empty_shard_and_replicas(on_ranks):
    on_ranks(tied_late_with_replicas, ranks=4)


def sharded_twice_with_replicas():
    rig.start()
    common, mesh = nn.Linear(8, 8), rig.mesh(1, 2)
    with pytest.raises(FsdpCompatError, match="already a shard"):
        small_models.shard(nn.Sequential(common), nn.Sequential(common), mesh=mesh)
    with pytest.raises(Exception, match="dim") as other:
        small_models.shard(nn.Linear(8, 8), shard_placement_fn=lambda _: torch.distributed.tensor.Shard(2))
    assert not isinstance(other.value, FsdpCompatError)


def test_only_a_second_sharding_gets_the_new_error(on_ranks):
    on_ranks(sharded_twice_with_replicas)


def container_under_accelerate():
    jobs.launch(2, transformer_cls_to_wrap="ListStage")
    torch.manual_seed(0)
    model = nn.Sequential(ListStage([nn.Linear(8, 8), nn.Linear(8, 8)]), nn.Linear(8, 4))
    want = copy.deepcopy(model).to(rig.device())
    small_models.train(want, small_models.sgd(want), range(2), is_sharded=False)
    _, model, optimizer = jobs.prepare(model)
    small_models.train(model, optimizer, range(2), is_sharded=True)
    return reference.expect_weights(model, want)


def test_accelerate_may_pick_a_container_that_has_a_forward(on_ranks):
    on_ranks(container_under_accelerate)
