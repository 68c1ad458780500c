"""A model whose weights are not contiguous must train as on one process."""

import copy

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2, FSDP2_ACCELERATE, Case


def transposed() -> str:
    jobs.launch(2)
    model = toys.llama(use_cache=False)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.data.t().contiguous().t()
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return reference.expect_weights(model, want)


def channels_last() -> str:
    rig.start()
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 4, 3))
    alone.to(rig.device(), memory_format=torch.channels_last)
    model = jobs.shard(2, copy.deepcopy(alone), nn.Conv2d)
    images = torch.randn(2, 3, 8, 8).to(rig.device(), memory_format=torch.channels_last)
    for one in (alone, model):
        one(images).square().mean().backward()
        torch.optim.SGD(one.parameters(), lr=0.5).step()
    return reference.expect_weights(model, alone)


CASES = [
    Case(transposed, fails_with="non-contiguous", proven_on=("latest", "v4.57"), needs=FSDP2_ACCELERATE),
    Case(channels_last, fails_with="non-contiguous", proven_on=("latest",), needs=FSDP2),
]
