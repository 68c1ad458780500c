"""Ranks that take random paths through a model train as one process does, and even ranks pay almost nothing."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_compat.selftest import rig
from fsdp_compat.selftest.scenarios import jobs, toys, uneven_use
from fsdp_compat.selftest.scenarios.uneven_use import WIDTH, Expert, Mixture


class Maze(nn.Module):
    """Runs the mixtures that the caller names, in that order, some of them twice."""

    def __init__(self, seed, recompute):
        super().__init__()
        torch.manual_seed(seed)
        self.head, self.recompute = nn.Linear(WIDTH, 1), recompute
        self.layers = nn.ModuleList(Mixture() for _ in range(3))
        self.layers[seed % 3].mix.requires_grad_(False)
        self.layers[0].experts[seed % 4].requires_grad_(False)

    def forward(self, x, path):
        for index, route in path:
            layer = self.layers[index]
            x = checkpoint(layer, x, route, use_reentrant=False) if self.recompute else layer(x, route)
        return {"loss": self.head(x).float().square().mean()}


def random_paths(fsdp, seed, *flags):
    def inputs(number, rank):
        dice = random.Random(f"{seed} {number} {rank}")
        layers = dice.choices(range(3), k=3) if "repeat" in flags else sorted(dice.sample(range(3), dice.randint(0, 3)))
        path = [(index, sorted(dice.sample(range(4), dice.randint(0, 2)))) for index in layers]
        return uneven_use.routed_inputs(number, rank) | {"path": path}

    def without_route(number, rank):
        return {key: value for key, value in inputs(number, rank).items() if key != "route"}

    return uneven_use.train(fsdp, Maze(seed, "recompute" in flags), {Mixture, Expert}, without_route, 6, *flags)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
@pytest.mark.parametrize(("seed", "flags"), list(enumerate(["repeat", "no-sync recompute", "accumulate zero2"])))
def test_random_paths(on_ranks, fsdp, seed, flags):
    on_ranks(random_paths, fsdp, seed, *flags.split())


def all_reduces_in_each_step(fsdp, kind):
    rig.start()
    if kind == "llama":
        model, batch = jobs.shard(fsdp, toys.llama()), toys.lm_batch(2)
    else:
        model = uneven_use.llava()
        model.config.vision_feature_layer = -1
        model, batch = jobs.shard(fsdp, model, *uneven_use.layers_of(model)), uneven_use.llava_inputs(7, rig.rank())
    counts, all_reduce = [], dist.all_reduce

    def counted(*args, **kwargs):
        counts[-1] += 1
        return all_reduce(*args, **kwargs)

    dist.all_reduce = counted
    for _ in range(5):
        counts.append(0)
        model(**toys.on_device(batch)).loss.backward()
    return counts


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_language_model_adds_no_collective_after_its_first_step(on_ranks, fsdp):
    first = 1 if fsdp == 1 else 4  # FSDP2's three units each compare ahead of their first reduction
    assert on_ranks(all_reduces_in_each_step, fsdp, "llama")[0] == [first, 0, 0, 0, 0]


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_model_with_towers_settles_at_one_collective(on_ranks, fsdp):
    """It compares the arguments. The vision tower's last norm, which no rank uses, costs none."""
    assert on_ranks(all_reduces_in_each_step, fsdp, "llava")[0][3:] == [1, 1]


def skip_with_partial_resharding():
    rig.start()
    model = jobs.shard(2, uneven_use.Routed(), Mixture, Expert, reshard_after_forward=2)
    with pytest.raises(RuntimeError, match=r"only some ranks run layers\.0\.experts.*Set reshard_after_forward"):
        model(**toys.on_device(uneven_use.routed_inputs(2, rig.rank())))


def test_an_integer_reshard_after_forward_is_refused_on_every_rank(on_ranks):
    on_ranks(skip_with_partial_resharding, ranks=4)
