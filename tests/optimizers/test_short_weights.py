"""Whole steps on weights of which some rank holds no part."""

import copy

import pytest
import torch
from torch import nn

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.features.optimizers.whole_step import stepped_whole
from fsdp_compat.scenarios import jobs, reference, small_models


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


def whole_step_inside_the_backward_pass():
    from torch.distributed.optim import _apply_optimizer_in_backward

    rig.start()
    model = jobs.shard(1, nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)), use_orig_params=True)
    _apply_optimizer_in_backward(torch.optim.Adafactor, model.parameters(), {}, register_hook=False)
    with pytest.raises(FsdpCompatError, match="Step it after the backward pass"):
        model(torch.ones(2, 8, device=rig.device())).sum().backward()


def test_a_whole_step_that_only_some_ranks_would_take_is_refused(on_ranks):
    on_ranks(whole_step_inside_the_backward_pass)
