"""A model's structure sets how closely its ranks are watched, and a skip that nothing foretold is stopped."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.features.training.uneven_ranks.skipping import Risk, survey
from fsdp_compat.scenarios import jobs, toys, uneven_use


class Chain(nn.Module):
    def __init__(self, name="layers", tower=False):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.head = name, nn.Linear(6, 1)
        self.add_module(name, nn.ModuleList(uneven_use.Expert(6, 6) for _ in range(3)))
        self.embedder = uneven_use.Expert(6, 6) if tower else None

    def forward(self, x, dropped=-1):
        for index, layer in enumerate(getattr(self, self.name)):
            x = x if index == dropped else x + layer(x).tanh()
        return {"loss": self.head(x).square().mean()}


def risk_of(model, *blocks):
    return survey(model, [model, *(module for module in model.modules() if isinstance(module, blocks))]).risk


@pytest.mark.parametrize("name", ["layers", "experts", "stuff"])
def test_names_do_not_count(name):
    assert risk_of(Chain(name), uneven_use.Expert) is Risk.UNKNOWN
    assert risk_of(Chain(name, tower=True), uneven_use.Expert) is Risk.BY_INPUT


@pytest.mark.parametrize(
    ("build", "risk"), [(toys.llama, Risk.NONE), (toys.t5, Risk.NONE), (uneven_use.llava, Risk.BY_INPUT)]
)
def test_transformers_models(build, risk):
    model = build()
    assert risk_of(model, *toys.blocks(model)) is risk


def test_a_forward_of_the_users_is_watched():
    model = toys.llama()
    model.model.__class__ = type("Own", (type(model.model),), {"forward": lambda self: None})
    assert risk_of(model, *toys.blocks(model)) is Risk.UNKNOWN


def late_drop(number, rank):
    return {"x": uneven_use.routed_inputs(number, rank)["x"], "dropped": rank if number == 5 else -1}


def stopped(fsdp, how):
    """Under `hybrid` the ranks of each replica agree with one another."""
    rig.start()
    model = jobs.shard(fsdp, Chain(), uneven_use.Expert, **uneven_use.options(fsdp, (how,)))
    for number in range(7):
        batch = toys.on_device(late_drop(number, rig.rank() // 2 if how == "hybrid" else rig.rank()))
        try:
            with torch.set_grad_enabled((how, number) != ("evaluation", 5)):
                loss = model(**batch)["loss"]
            if loss.requires_grad:
                loss.backward()
        except FsdpCompatError as error:
            dist.barrier()
            return number, "fsdp_skips_units" in str(error)


@pytest.mark.parametrize(("fsdp", "how"), [(1, "plain"), (2, "hybrid"), (2, "evaluation")])
def test_a_first_skip_late_in_the_run_stops_every_rank(on_ranks, fsdp, how):
    ranks = 4 if how == "hybrid" else 2
    assert on_ranks(stopped, fsdp, how, ranks=ranks) == [[5 + (how == "evaluation"), True]] * ranks


def declared(fsdp):
    model = Chain()
    model.fsdp_skips_units = True
    uneven_use.train(fsdp, model, {uneven_use.Expert}, late_drop, 7)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_declared_model_is_followed(on_ranks, fsdp):
    on_ranks(declared, fsdp)


def all_ranks_skip_in_a_file_store():
    store = rig.scratch() / "store"
    rig.rendezvous = lambda: {"init_method": f"file://{store}", "rank": rig.rank(), "world_size": rig.world()}
    rig.start()
    model, sizes = jobs.shard(2, Chain(tower=True), uneven_use.Expert), []
    for number in range(7):
        model(**toys.on_device(late_drop(number, 0)))["loss"].backward()
        sizes.append(store.stat().st_size)
    dist.barrier()
    return sizes[-1] - sizes[1]


def test_a_file_store_does_not_grow(on_ranks):
    assert on_ranks(all_ranks_skip_in_a_file_store) == [0, 0]
