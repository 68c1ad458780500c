"""A slice of the differential test, and its verdicts."""

import pytest

from differential.recipe import draw
from differential.trial import PRELOAD, Run, Trial, try_seed
from fsdp_compat.selftest.rig.launcher import Launcher, Outcome


@pytest.fixture(scope="module")
def drawing():
    with Launcher("gloo", preload=PRELOAD) as launcher:
        yield launcher


SEEDS = [
    *range(12),
    48,
    50,
    83,
    101,
    214,
    225,
    239,
    283,
    350,
    402,
    429,
    529,
    *(pytest.param(seed, marks=pytest.mark.stacks("v4.57")) for seed in range(12, 18)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job_is_not_harmed(request, drawing, seed):
    if draw(seed).sim:
        request.getfixturevalue("device")
    trial = try_seed(drawing, seed)
    assert not trial.alone.fault, trial.alone.outcome.log
    assert not trial.harm and not trial.is_silently_wrong, f"{trial.recipe}\n{trial.patched.outcome.log}"


def run(kind="right", **values):
    return Run(Outcome(kind, "", [{"wrong": {}, "traffic": 100, "gathered": 100} | values], "", 0, "gloo"))


@pytest.mark.parametrize(
    ("stock", "patched", "harm"),
    [
        (run(), run("hang"), "right on stock"),
        (run(), run(wrong={"weights": 1}), "weights off"),
        (run(), run(gathered=101), "gathered at once"),
        (run(), run(traffic=111), "through collectives"),
        (run("crash"), run(wrong={"weights": 1}), "stock crashes"),
        (run(), run(traffic=110), None),
        (run(), run(traffic=150, gathered=50), None),
        (run(wrong={"weights": 1}), run(wrong={"weights": 1}), None),
    ],
)
def test_what_counts_as_harm(stock, patched, harm):
    found = Trial(0, draw(0), run(), stock, patched).harm
    assert found is None if harm is None else harm in found


@pytest.mark.parametrize(
    ("unrounded", "is_harm"), [(run(), True), (run("crash"), True), (run(wrong={"weights": 1}), False)]
)
def test_a_cost_counts_unless_stock_is_shown_wrong_without_rounding(unrounded, is_harm):
    assert bool(Trial(0, draw(0), run(), run(), run(traffic=150), unrounded).harm) == is_harm


@pytest.mark.parametrize("patched", [run("crash"), run("hang"), run(wrong={"weights": 1})])
def test_a_hidden_fault_of_stock_excuses_no_failure_but_a_refusal(patched):
    assert Trial(0, draw(0), run(), run(), patched, run(wrong={"weights": 1})).harm
