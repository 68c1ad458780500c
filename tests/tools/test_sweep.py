"""A quick part of the architecture sweep, and its command."""

import json
import subprocess
import sys

import pytest

from fsdp_compat.tools.sweep import cell

CELLS = [
    ("bert", "train", 2),
    ("deberta-v2:classify", "size", 1),
    ("jamba", "size", 1),
    ("clip", "load", 2),
    ("llava", "load", 1),
    ("bart", "save", 2),
    ("opt", "generate", 1),
]


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize(("name", "scenario", "fsdp"), CELLS)
def test_an_architecture_trains_as_on_one_process(on_ranks, name, scenario, fsdp):
    figure = on_ranks(cell.run, name, scenario, fsdp)[0]
    assert not figure.startswith(cell.SKIPPED), figure


def sweep(*words):
    return subprocess.run([sys.executable, "-m", "fsdp_compat", "sweep", *words], capture_output=True, text=True)


@pytest.mark.long
def test_the_command_reports_a_wrong_cell_and_one_that_it_cannot_run():
    done = sweep("bert", "--scenario=size", "--scenario=generate", "--fsdp=1", "--stock", "--json")
    outcomes = [json.loads(line)["outcome"] for line in done.stdout.splitlines()]
    assert done.returncode == 1, done.stderr
    assert outcomes[0] in ("wrong", "crash")
    assert outcomes[1:] == ["skipped"]


def test_the_command_refuses_an_unknown_architecture():
    done = sweep("lama")
    assert done.returncode == 2
    assert "no model_type 'lama'" in done.stderr
