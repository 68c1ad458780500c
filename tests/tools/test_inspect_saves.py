"""`inspect` and `export` on the files that real ranks write, on stock libraries unless a job says otherwise."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import stacks
from fsdp_compat.rig.launcher import Job
from fsdp_compat.tools.inspection.exporting import export
from fsdp_compat.tools.inspection.faults import Flaw, Refusal
from fsdp_compat.tools.inspection.inspecting import inspect
from tests.tools import stock_saves as jobs

STACK = stacks.current() or "latest"
pytestmark = pytest.mark.stacks("latest", "v4.57", "v4.44")

SOUND = set(), True
BY_HAND = dict.fromkeys(("state", "parameters", "shards", "distributed"), SOUND)
FLAT, NO_MODEL = {Flaw.FLAT}, False


def on(*names, then, otherwise=SOUND):
    return then if STACK in names else otherwise


def job(function, *args, saves, **options):
    """`saves` has, for each path that the job writes, the faults in it and whether export gets the model."""
    return Job(function, args, **{"env": {"FSDP_COMPAT_DISABLE": "all"}, "collective_timeout": 20} | options), saves


def full_checkpoint(*more):
    """accelerate 0.34 leaves the root unit's weights flat in model.safetensors."""
    return on("v4.44", then=({Flaw.FLAT, *more}, True), otherwise=(set(more), True))


FINAL = on("v4.44", then=(FLAT, NO_MODEL))
FIRST = [
    job(jobs.trainer, 1, "tied", saves={"out": full_checkpoint(), "final": FINAL}),
    job(jobs.trainer, 1, "unfrozen", saves={"out": ({Flaw.MISSING_TENSORS}, NO_MODEL)}),
    job(jobs.loop, 1, "sharded+tied", saves=BY_HAND | {"local": SOUND, "shards/model_1.pt": ({Flaw.ONE_RANK}, False)}),
    job(jobs.unwrapped, "tied", saves={"final": (FLAT, NO_MODEL)}),
    job(jobs.wrapped, saves=dict.fromkeys(("ddp.pt", "compiled"), ({Flaw.PREFIX}, True))),
    job(jobs.split_tie, saves={"final": ({Flaw.TIE}, NO_MODEL)}),
    job(jobs.empty_adapter, saves={"final": on("latest", then=SOUND, otherwise=({Flaw.EMPTY_ADAPTER}, NO_MODEL))}),
    job(jobs.resumed, 1, "sharded", saves={"out": on("v4.44", then=SOUND, otherwise=({Flaw.RESTARTED}, None))}),
]
MORE = [
    job(jobs.trainer, 1, "flat", saves={"out": full_checkpoint(), "final": FINAL}),
    job(jobs.trainer, 1, "lora", saves={"out": SOUND, "final": SOUND}),
    job(jobs.trainer, 1, "embedding", saves={"out": full_checkpoint(), "final": FINAL}),
    job(jobs.trainer, 1, "sharded", saves={"out": SOUND, "out/checkpoint-2/pytorch_model_fsdp_0": SOUND}, ranks=3),
    job(jobs.trainer, 1, "sharded+lora", saves={"out": SOUND}),
    job(jobs.trainer, 1, "sharded+classifier", saves={"out": SOUND}),
    job(jobs.trainer, 1, "sharded+tied+compile", saves={"out": (FLAT, NO_MODEL)}),
    job(jobs.trainer, 1, "compile", saves={"final": ({Flaw.FLAT, Flaw.PREFIX}, NO_MODEL)}),
    job(jobs.loop, 1, "lora", saves=BY_HAND | {"local": SOUND}, ranks=3),
    job(jobs.loop, 1, "unfrozen", saves=BY_HAND),
    job(jobs.loop, 1, "hybrid+sharded", saves=BY_HAND, ranks=4, nodes=2),
    job(jobs.local_state, saves={"state": SOUND}),
    job(jobs.unwrapped, "flat", saves={"final": (FLAT, NO_MODEL)}),
    job(jobs.unwrapped, "embedding", saves={"final": (FLAT, NO_MODEL)}),
    job(jobs.diverged, saves={"out": (full_checkpoint(Flaw.NOT_FINITE)[0], NO_MODEL)}),
    job(jobs.failed, saves={"out": full_checkpoint(Flaw.UNFINISHED, Flaw.NO_OPTIMIZER)}),
    job(jobs.resumed, 1, "sharded+tied", saves={"out": SOUND}, env={}),
    job(jobs.trainer, 1, "unfrozen", saves={"out": SOUND}, env={}),
    job(jobs.trainer, 1, "sharded+head", saves={"out": SOUND, "final": SOUND}, env={}),
    job(jobs.trainer, 1, "sharded+tied+compile", saves={"out": SOUND, "final": SOUND}, env={}),
]
if STACK != "v4.44":  # it has no FSDP2
    FIRST += [job(jobs.trainer, 2, "lora", saves={"out": on("v4.57", then=({Flaw.ONE_RANK}, True))})]
    MORE += [
        job(jobs.trainer, 2, "tied", saves={"out": SOUND, "final": SOUND}),
        job(jobs.trainer, 2, "sharded+lora+checkpointing", saves={"out": SOUND}),
        job(jobs.loop, 2, "sharded+tied", saves=BY_HAND | {"rows": SOUND}, ranks=3),
        job(jobs.loop, 2, "hybrid+sharded", saves=BY_HAND | {"rows": SOUND}, ranks=4, nodes=2),
        job(jobs.resumed, 2, "sharded", saves={"out": on("v4.57", then=({Flaw.RESTARTED}, None))}),
    ]


def kinds_in(report):
    return {fault.kind for part in (report, *report.checkpoints) for fault in part.faults}


def gaps_without_the_package(exports):
    words = [str(path) for pair in exports.items() for path in pair]
    script = Path(__file__).with_name("load_exports.py")
    done = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("cases", [FIRST, pytest.param(MORE, marks=pytest.mark.long)], ids=["first", "more"])
def test_faults_are_named_and_exports_give_one_process_logits(cases, launcher, tmp_path):
    """In one test, so that one process loads all the exports. None marks a model that no one process trains."""
    exports, got, wanted = {}, {}, {}
    for number, (run, saves) in enumerate(cases):
        folder = tmp_path / f"{number}-{run.function.__name__}"
        outcome = launcher.run(Job(**vars(run) | {"scratch": str(folder)}))
        assert outcome.right or run.function is jobs.failed, f"{run.args} {outcome}\n{outcome.log}"
        for name, (kinds, recovers) in saves.items():
            path, out, config = folder / name, folder / f"export-{len(got)}", str(folder / "config")
            report, alone = inspect(path, config), inspect(path)
            try:
                export(path, out, config)
            except Refusal:
                assert not out.exists()
            # Without a config there may be doubt, but no wrong verdict.
            got[path] = kinds_in(report), out.exists(), report.exports.answer, alone.status in (report.status, 2)
            wanted[path] = kinds, recovers is not False, recovers is not False, True
            if out.exists() and recovers:
                exports[out] = folder
    assert {path: found for path, found in got.items() if found != wanted[path]} == {}
    gaps = gaps_without_the_package(exports)
    sound = sum(not kinds for kinds, *_ in got.values())
    print(f"{sound} sound, {len(got) - sound} damaged, {len(gaps)} exports within {max(gaps.values()):.1e}")
    assert {export: gap for export, gap in gaps.items() if not gap < 1e-4} == {}
