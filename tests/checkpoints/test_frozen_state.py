"""Jobs that pass through `frozen-optimizer-state` or `unused-optimizer-state` and must stay as they are."""

import copy

import pytest
import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import small_models
from fsdp_compat.scenarios.checkpoints.frozen_optimizer_state import reloaded


def with_a_resting_layer(is_sharded):
    rig.start()
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)).to(rig.device())
    if is_sharded:
        small_models.shard(*model, model)
    optimizer = torch.optim.AdamW(model.parameters())
    small_models.train(model, optimizer, range(1), is_sharded)
    model[0].requires_grad_(False)
    return model, optimizer


def flags_and_state(model, optimizer):
    return [[layer.weight.requires_grad, bool(optimizer.state.get(layer.weight))] for layer in model]


def after_a_load(is_sharded):
    model, optimizer = with_a_resting_layer(is_sharded)
    return flags_and_state(model, reloaded(model, optimizer, "sharded"))


@pytest.mark.parametrize("is_sharded", [True, False])
def test_only_a_sharded_weight_that_has_trained_gets_state_and_none_thaws(on_ranks, is_sharded):
    assert on_ranks(after_a_load, is_sharded)[0] == [[False, is_sharded], [True, True], [False, False]]


def after_a_failed_load():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model, optimizer = with_a_resting_layer(is_sharded=True)
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    del saved["state"]["1.weight"]
    fresh = torch.optim.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="Missing optimizer state"):
        set_optimizer_state_dict(model, fresh, saved)
    return flags_and_state(model, fresh)[0]


def test_a_load_that_fails_leaves_the_weight_frozen_and_without_state(on_ranks):
    assert on_ranks(after_a_failed_load) == [[False, False]] * 2


def unused_layer_without_fsdp():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    rig.start()
    model = nn.ModuleList(parallelize_module(nn.Linear(8, 8), rig.mesh(), ColwiseParallel()) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model[0](torch.ones(2, 8)).sum().backward()
    optimizer.step()
    return list(get_optimizer_state_dict(model, optimizer)["state"])


def test_tensor_parallelism_alone_gets_no_state_for_an_unused_layer(on_ranks):
    assert on_ranks(unused_layer_without_fsdp)[0] == ["0.weight", "0.bias"]
