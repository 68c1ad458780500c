"""Ranks that take random paths through a model train as one process does, and even ranks pay almost nothing."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.scenarios import habits, jobs, reference, toys, uneven_use
from fsdp_compat.scenarios.uneven_use import WIDTH, Expert, Mixture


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
    first = 1 if fsdp == 1 else 5  # FSDP2 compares the ranks' ties, and each of three units before it reduces
    assert on_ranks(all_reduces_in_each_step, fsdp, "llama")[0] == [first, 0, 0, 0, 0]


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_model_with_towers_settles_at_no_collective(on_ranks, fsdp):
    """The arguments, and the vision tower's last norm that no rank uses, are compared in the store."""
    assert on_ranks(all_reduces_in_each_step, fsdp, "llava")[0][3:] == [0, 0]


def skip_with_partial_resharding():
    rig.start()
    model = jobs.shard(2, uneven_use.Routed(), Mixture, Expert, reshard_after_forward=2)
    with pytest.raises(RuntimeError, match=r"only some ranks run layers\.0\.experts.*Set reshard_after_forward"):
        model(**toys.on_device(uneven_use.routed_inputs(2, rig.rank())))


def test_an_integer_reshard_after_forward_is_refused_on_every_rank(on_ranks):
    on_ranks(skip_with_partial_resharding, ranks=4)


def own_teachers():
    """One model holds a student that is averaged, and a frozen teacher that differs by rank."""
    rig.start()
    torch.manual_seed(rig.rank())
    teacher = nn.Linear(4, 4).requires_grad_(False)
    torch.manual_seed(0)
    alone, x = nn.Sequential(teacher, nn.Linear(4, 1)).to(rig.device()), torch.ones(4, device=rig.device())
    model = jobs.shard(2, copy.deepcopy(alone), mesh=rig.mesh(rig.world(), 1))
    model(x).backward()
    assert model(x).equal(alone(x))


def sharpness_aware():
    """Each replica moves its weights along its own gradient before the pass that is averaged."""
    rig.start()
    model, _ = habits.sharded(1, toys.llama(), ("no-shard",))
    batch = toys.mine(toys.lm_batch(2))
    with model.no_sync():
        model(**batch).loss.backward()
    for param in model.parameters():
        param.data.add_(param.grad, alpha=0.01)
    model(**batch).loss.backward()


def own_sum_over_replicas():
    rig.start()
    model, batch, own = toys.llama(), toys.lm_batch(2), [dist.new_group([rank]) for rank in range(2)][rig.rank()]
    want, hybrid = reference.sgd(model, batch, steps=2), torch.distributed.fsdp.ShardingStrategy.HYBRID_SHARD
    model = jobs.shard(1, model, process_group=(own, dist.group.WORLD), sharding_strategy=hybrid)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(**toys.mine(batch)).loss.backward()
        for param in model.parameters():
            dist.all_reduce(param.grad)
        optimizer.step()
        optimizer.zero_grad()
    reference.expect_weights(model, want)


class Unsized(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        raise AssertionError("the sampler was asked for its length")


def own_padding():
    from accelerate import DataLoaderConfiguration

    jobs.launch(2)
    accelerator, model, _ = jobs.prepare(toys.llama(), dataloader_config=DataLoaderConfiguration(even_batches=False))
    rows, calls = toys.tokens(3).to(rig.device()), []
    batches = iter(accelerator.prepare(torch.utils.data.DataLoader(rows, sampler=Unsized())))
    model.register_forward_hook(lambda *_: calls.append(None))
    with torch.no_grad():
        for number in range(2):
            model(next(batches) if number + rig.rank() < 2 else rows[:1])
    accelerator.wait_for_everyone()
    assert len(calls) == 2


@pytest.mark.parametrize("job", [own_teachers, sharpness_aware, own_sum_over_replicas, own_padding])
def test_a_job_that_is_right_on_stock_stays_right(on_ranks, job):
    for disabled in ("all", ""):
        on_ranks(job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)
