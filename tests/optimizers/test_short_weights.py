"""torch's Muon on a weight that has fewer rows than there are ranks."""

import copy

import pytest
import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.features.optimizers.whole_step import stepped_whole
from fsdp_compat.scenarios import reference, small_models


def muon_with_a_head_of(rows):
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, rows, bias=False))
    start, want = copy.deepcopy(model), copy.deepcopy(model).to(rig.device())
    small_models.train(want, torch.optim.Muon(want.parameters(), lr=0.02), range(1), is_sharded=False)
    small_models.shard(*model, model)
    optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
    small_models.train(model, optimizer, range(1), is_sharded=True)
    reference.expect_updates(model[1], want[1], start[1])  # bf16 blurs the first layer, whose gradient has low rank
    return [weight.name for weight in stepped_whole(optimizer).values()]


@pytest.mark.parametrize(("rows", "whole"), [(2, ["1.weight"]), (3, [])])
def test_only_such_a_weight_is_stepped_whole(on_ranks, rows, whole):
    assert on_ranks(muon_with_a_head_of, rows, ranks=3) == [whole] * 3
