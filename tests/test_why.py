"""`python -m fsdp_compat why` finds a symptom in mangled logs, in public threads and in real ranks' logs."""

import argparse
import gzip
import json
import subprocess
import sys
import textwrap
import traceback
import tracemalloc
from collections import Counter

import pytest

import fsdp_compat
import stacks
from fsdp_compat.engine.errors import FsdpCompatError, error_like
from fsdp_compat.selftest.scenarios.case import cases_of
from fsdp_compat.tools.commands import why
from fsdp_compat.tools.guard.errors import GuardError
from fsdp_compat.tools.known_limits import LIMITS

PATCHES = [status.patch for status in fsdp_compat.status()]
ERROR = "ValueError: fully_shard doesn't support scalar parameters. Change logit_scale to a 1D tensor"
LOG = f"step 1\nstep 2\n[rank1]: {ERROR}\nbye\n"
PATCH = "scalar-parameters-fsdp2"


def ask(capsys, *words):
    status = why.main(argparse.Namespace(text=list(map(str, words)), json=True))
    output = capsys.readouterr()
    return status, json.loads(output.out)["matches"] if output.out else output.err


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("scalar", "\x1b[1;31mscalar\x1b[0m").encode(),
        LOG.replace("scalar", "#033[31mscalar#033[0m").encode(),
        LOG.replace("'", "\u2019").encode(),
        LOG.encode("utf-16"),
        b"\xff\x80\x00" + LOG.encode(),
        gzip.compress(LOG.encode()),
    ],
    ids=["crlf", "colour", "syslog", "curly", "utf-16", "binary", "gzip"],
)
def test_a_log_file_in_any_form(tmp_path, capsys, content):
    log = tmp_path / ("job.log.gz" if content.startswith(b"\x1f\x8b") else "job.log")
    log.write_bytes(content)
    status, (match,) = ask(capsys, log)
    assert (status, match["id"], match["line"], match["state"]) == (0, PATCH, 3, "active")
    assert match["text"] == f"[rank1]: {ERROR}"


def test_a_paste_that_a_terminal_wrapped():
    for lines in textwrap.wrap(ERROR, 30), [ERROR[:20], ERROR[20:]]:
        assert list(why.find(PATCHES, ["".join(f"[rank0]: {line}\n" for line in lines)])) == [PATCH]


def test_every_patch_is_found_by_its_own_symptom():
    assert [patch.id for patch in PATCHES if patch.id not in why.find(PATCHES, [patch.symptom])] == []


def test_a_long_log_is_read_in_pieces_and_a_match_may_straddle_two(tmp_path, capsys):
    lines = 16 * 2**20 // 64
    filler = ("x" * 63 + "\n") * lines
    (tmp_path / "job.log").write_text(filler[:-25] + ERROR)
    fsdp_compat.status(PATCH, load=True)
    tracemalloc.start()
    _, (match,) = ask(capsys, tmp_path / "job.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (match["id"], match["line"]) == (PATCH, lines)
    assert peak < len(filler) / 2


@pytest.mark.parametrize(
    ("word", "status", "answer"),
    [("ZeroDivisionError: division by zero", 1, []), (" ", 2, "no text"), ("gone.log", 2, "no such file: gone.log")],
)
def test_no_match_and_bad_input(capsys, word, status, answer):
    got = ask(capsys, word)
    assert got[0] == status and (got[1] == answer or answer in got[1])


def test_standard_input():
    command = [sys.executable, "-m", "fsdp_compat", "why"]
    done = subprocess.run(command, input="KeyError: None\n", capture_output=True, text=True, cwd=stacks.ROOT)
    assert done.returncode == 0
    assert done.stdout.startswith("Several causes fit.")
    assert "\naccelerate-state-dict\n" in done.stdout and "not needed: accelerate" in done.stdout


def test_messages_from_public_threads():
    """docs/tools.md gives the counts."""
    ids = [entry.id for entry in (*PATCHES, *LIMITS)]
    assert len(set(ids)) == len(ids)
    lines = (stacks.ROOT / "tests/why_messages.tsv").read_text().splitlines()
    right, wrong = Counter(), []
    for part, answer, thread, message in (line.split("\t") for line in lines if not line.startswith("#")):
        assert answer in (*ids, "none"), thread
        if answer in (named := why.find(PATCHES, [message])):
            right[part] += 1
        elif named:
            wrong.append(message)
    # Only the traceback tells these from FSDP's.
    assert wrong == ["RuntimeError: 'weight' must be 2-D", "KeyError: None", "TypeError: cannot pickle 'module' object"]
    assert right == {"tuned": 32, "held-out": 7}


def test_a_limit_is_no_patch(capsys):
    status = why.main(argparse.Namespace(text=["OSError: No space left on device"], json=True))
    answer = json.loads(capsys.readouterr().out)
    assert (status, answer["matches"], answer["next"]) == (1, [], [])
    assert answer["limits"][0]["id"] == "failed-write"


@pytest.mark.parametrize("make", [FsdpCompatError, GuardError, lambda message: error_like(OSError, message)])
def test_a_refusal_is_quoted_with_its_way_out(make):
    log = "".join(traceback.format_exception_only(make("It cannot go on. " * 20 + "Do this instead.")))
    (name, match), *others = why.find(PATCHES, [log]).items()
    assert (name, others) == ("refusal", []) and match.text.endswith("Do this instead.")


@pytest.mark.parametrize("file", ["deepspeed/runtime/engine.py", "torch/nn/parallel/distributed.py"])
def test_no_patch_is_named_for_another_engine(file):
    log = f"  File \"/lib/{file}\", line 9, in forward\nRuntimeError: 'weight' must be 2-D\n"
    assert list(why.find(PATCHES, [log])) == ["other-engine"]


def test_with_no_match_it_says_what_to_run(capsys):
    assert why.main(argparse.Namespace(text=["AttributeError: 'Model' object has no attribute 'x'"], json=False)) == 1
    assert capsys.readouterr().out.splitlines()[1].strip() == "python -m fsdp_compat verify SCRIPT"


@pytest.mark.parametrize(
    "patch_id", ["scalar-parameters-fsdp1", "scalar-parameters-fsdp2", "safe-fsdp2-units", "sharded-generate"]
)
def test_it_names_the_patch_for_a_real_failure(launcher, patch_id):
    outcomes = (launcher.run(case.without(patch_id)) for case in cases_of(patch_id) if "latest" in case.proven_on)
    log = next(outcome.log for outcome in outcomes if outcome.kind == "crash")
    named = why.find(PATCHES, [log]).keys() & {patch.id for patch in PATCHES}
    assert patch_id in named and len(named) <= 3
