"""A slice of the differential test, and its verdicts."""

import dataclasses
import sys

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from fsdp_compat.engine import settings
from fsdp_compat.rig.launcher import Launcher, Outcome
from tests.differential import rank
from tests.differential.draw import draw
from tests.differential.habits import HABITS
from tests.differential.trial import PRELOAD, Run, Runs, Trial, try_seed


@pytest.fixture(scope="module")
def drawing():
    with Launcher("gloo", preload=PRELOAD) as launcher:
        yield launcher


SEEDS = [
    344,  # a forward pass after a gradient was dropped, which raced on a side stream
    *(0, 2, 4, 15, 19, 23),
    *(96, 100, 108, 166, 192, 202, 428, 450, 478, 566, 700, 804, 858, 1058),
    *(pytest.param(seed, marks=pytest.mark.stacks("v4.57")) for seed in range(24, 28)),
]


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job_is_not_harmed(request, drawing, seed):
    if draw(seed).sim:
        request.getfixturevalue("device")
    trial = try_seed(drawing, seed)
    assert not trial.alone.fault, trial.alone.outcome.log
    assert not trial.harm and not trial.is_silently_wrong, f"{trial.recipe}\n{trial.patched.outcome.log}"


def test_500_seeds_draw_every_habit_and_every_way_to_run():
    recipes = [draw(seed) for seed in range(500)]
    assert {habit for recipe in recipes for habit in recipe.habits} >= {*HABITS, "some-offloaded", "autocasts"}
    assert {(recipe.fsdp, recipe.ranks) for recipe in recipes} >= {(0, 1), (0, 2), (1, 3), (2, 4)}
    assert {recipe.route for recipe in recipes} >= {"loaded", "loaded-trainer"}
    assert any(recipe.wrap == "by-hand" for recipe in recipes)


def planted(fields, wanted):
    """Stands for a patch that harms a job after each step."""
    harm = fields["habits"][0]

    def has_source(model):
        return hasattr(sys.modules[type(model).__bases__[-1].__module__], "__file__")

    def after_step(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0].data
        if harm == "waits":
            weight.sum().item()
        for _ in range(2 * (harm == "votes")):
            dist.all_reduce(weight.new_zeros(1))
        if harm == "rounds" or any(guesses):
            weight.mul_(1 + 2e-7)

    def guess(module, _):
        if hasattr(module, "body"):
            guesses.append({"names": not hasattr(module, "layers"), "reads": not has_source(module)}.get(harm))

    guesses = []
    torch.nn.modules.module.register_module_forward_pre_hook(guess)
    register_optimizer_step_post_hook(after_step)
    return rank.run(fields, wanted)


@pytest.mark.long
def test_planted_harms_are_found(drawing, device):
    off = {settings.DISABLE: "all"}
    setup = {"route": "torch", "model": "looking", "fsdp": 1, "wrap": "none", "optimizer": "sgd", "habits": ()}
    recipe = dataclasses.replace(draw(23), **setup)
    with Runs(drawing, recipe) as runs:
        alone, stock = runs.alone(), runs.stock()

        def found(harm, twin="none"):
            runs.recipe = dataclasses.replace(recipe, habits=(harm,))
            harmed = runs.patched(off, twin, f"{__name__}:planted")
            patched = {"patched": harmed} if twin == "none" else {"patched": stock, "twin": harmed}
            return Trial(0, recipe, alone, stock, **patched).harm

        assert not found("nothing", "renamed")
        assert "the bits are not stock's" in found("rounds")
        assert "a settled step costs" in found("waits")
        assert "a settled step costs" in found("votes")
        assert "its twin has other bits" in found("names", "renamed")
        assert "its twin has other bits" in found("reads", "sourceless")


LINE = f"fsdp_compat: changed a number. To turn this off: {settings.DISABLE}=some-patch"


def run(kind="right", log="", step=(0, 0, 0), **values):
    cost = dict(zip(("collectives", "bytes", "host syncs"), step, strict=True))
    usual = {"wrong": {}, "traffic": 100, "gathered": 100, "bits": {"loss": "1"}, "cost": cost, "settled": [cost]}
    return Run(Outcome(kind, "", [usual | values], log, 0, "gloo"))


@pytest.mark.parametrize(
    ("stock", "patched", "harm"),
    [
        (run(), run("hang"), "right on stock"),
        (run(), run(wrong={"weights": 1}), "weights off"),
        (run(), run(gathered=101), "gathered at once"),
        (run(), run(traffic=111), "through collectives"),
        (run("crash"), run(wrong={"weights": 1}), "stock crashes"),
        (run(), run(bits={"loss": "2"}), "bits are not stock's"),
        (run(), run(step=(2, 8, 0)), "settled step"),
        (run(), run(step=(1, 1025, 0)), "settled step"),
        (run(), run(step=(1, 4, 1)), "settled step"),
        (run(), run(log=LINE, traffic=111), "through collectives"),
        (run(), run(log=LINE, bits={"loss": "2"}, step=(2, 8, 1)), None),
        (run(), run(step=(1, 1024, 0)), None),
        (run(), run(traffic=110), None),
        (run(), run(traffic=150, gathered=50), None),
        (run(wrong={"weights": 1}), run(wrong={"weights": 1}), None),
    ],
)
def test_what_counts_as_harm(stock, patched, harm):
    found = Trial(0, draw(0), run(), stock, patched).harm
    assert found is None if harm is None else harm in found


@pytest.mark.parametrize("patched", [run(log=LINE), run(log="a.py:1: FsdpCompatWarning: mind"), run(step=(1, 4, 0))])
def test_a_job_without_fsdp_prints_nothing_and_pays_nothing(patched):
    assert "without FSDP" in Trial(0, dataclasses.replace(draw(0), fsdp=0), run(), run(), patched).harm


def test_a_twin_must_fail_where_the_job_does():
    assert Trial(0, draw(0), run(), run("crash"), run(), twin=run("crash")).harm
    assert not Trial(0, draw(0), run(), run("crash"), run("crash"), twin=run("crash")).harm


ROUNDING = dataclasses.replace(draw(0), bf16=True)


@pytest.mark.parametrize(
    ("unrounded", "is_harm"), [(run(), True), (run("crash"), True), (run(wrong={"weights": 1}), False)]
)
def test_a_cost_counts_unless_stock_is_shown_wrong_without_rounding(unrounded, is_harm):
    assert bool(Trial(0, ROUNDING, run(), run(), run(log=LINE, traffic=150), unrounded).harm) == is_harm


@pytest.mark.parametrize("patched", [run("crash"), run("hang"), run(wrong={"weights": 1}), run(traffic=150)])
def test_a_hidden_fault_of_stock_excuses_no_failure_but_a_refusal(patched):
    assert Trial(0, ROUNDING, run(), run(), patched, run(wrong={"weights": 1})).harm
