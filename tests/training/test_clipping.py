"""Clipping never scales the ranks' shards by different norms, never hangs, and costs what it does on stock."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.scenarios import jobs, toys
from tests.differential.gauges import Gauges


def own_norm_layers(route):
    """The libraries take the norm of each mesh themselves, without torch's `clip_grad_norm_`."""
    jobs.launch(2, ignored_modules=r"model\.norm")
    model, batch = toys.llama(layers=1, use_cache=False), toys.lm_batch(2 * rig.world())
    model.model.norm.weight.data += rig.rank()
    if route == "trainer":
        with pytest.raises(FsdpCompatError, match="differ from rank to rank"):
            jobs.trainer(model, batch, max_grad_norm=1e-3).train()
        return
    accelerator, model, _ = jobs.prepare(model)
    model(**toys.mine(batch)).loss.backward()
    accelerator.clip_grad_norm_(model.parameters(), 1e3)  # it is right while nothing is clipped
    with pytest.raises(FsdpCompatError, match="differ from rank to rank"):
        accelerator.clip_grad_norm_(model.parameters(), 1e-3)


@pytest.mark.parametrize("route", ["accelerate", "trainer"])
def test_the_libraries_own_clipping_is_stopped_if_the_ranks_norms_differ(on_ranks, route):
    on_ranks(own_norm_layers, route, collective_timeout=20)


def only_ranks_with_gradients_clip():
    rig.start()
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 1))
    model = jobs.shard(1, model, use_orig_params=True)
    model(torch.ones(8)).backward()
    if parameters := [parameter for parameter in model.parameters() if parameter.grad is not None]:
        with pytest.raises(FsdpCompatError, match="also where the list is empty"):
            nn.utils.clip_grad_norm_(parameters, 1.0)
    dist.barrier()
    return bool(parameters)


def test_a_rank_that_clips_alone_is_told_and_does_not_hang(on_ranks):
    options = {"env": {"FSDP_COMPAT_SAVE_WAIT": "1"}, "collective_timeout": 20}
    assert on_ranks(only_ranks_with_gradients_clip, **options) == [False, True]


def clips_each_tensor():
    rig.start()
    model, gauges = jobs.shard(2, nn.Linear(8, 8)), Gauges()
    model(torch.ones(8)).sum().backward()
    gauges.start()
    totals = []
    for foreach in (None, False, True):
        for parameter in model.parameters():
            nn.utils.clip_grad_norm_(parameter, 0.1, foreach=foreach)
            totals.append(gauges.collectives)
    return totals


@pytest.mark.stacks("v4.57")
def test_clipping_each_tensor_takes_no_more_collectives_than_on_stock(on_ranks):
    stock, patched = (on_ranks(clips_each_tensor, env={"FSDP_COMPAT_DISABLE": off}) for off in ("all", ""))
    assert patched == stock


def clips_each_group():
    """Rank 0 holds nothing of the bias, so only it has a parameter without a gradient."""
    rig.start()
    model = jobs.shard(1, nn.Linear(8, 8), use_orig_params=True)
    model(torch.ones(8)).sum().backward()
    norms = [nn.utils.clip_grad_norm_(group, 100.0).item() for group in ([], list(model.parameters()))]
    assert norms == pytest.approx([0, 72**0.5])


def test_all_ranks_may_clip_an_empty_list(on_ranks):
    on_ranks(clips_each_group, collective_timeout=10)
