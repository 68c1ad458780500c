"""The README's examples, on pretrained models."""

import os
import re
import subprocess
import sys

import pytest

import stacks

TRAIN = stacks.ROOT / "examples" / "train.py"


@pytest.mark.parametrize("options", [["--shrink"], pytest.param([], marks=pytest.mark.long)], ids=["shrunk", "whole"])
def test_the_main_job_trains_as_it_does_unsharded(verify, options):
    report = verify(*options, TRAIN)
    assert report.verdict == "same"
    assert "checkpointing-dropout" in report.patches


@pytest.mark.long
def test_on_stock_libraries_the_main_job_has_wrong_gradients(verify):
    report = verify("--stock", "--shrink", TRAIN)
    assert (report.step, report.kind, report.fixed_by) == (1, "gradient", ["checkpointing-dropout"])


def finetune(*args, example="finetune.py", **env):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    return subprocess.run(
        [
            "timeout",
            "600",
            sys.executable,
            "-m",
            "fsdp_compat",
            "run",
            "--cpu",
            "--",
            *torchrun,
            stacks.ROOT / "examples" / example,
            *args,
        ],
        env=os.environ | {"PYTHONPATH": str(stacks.ROOT), **env},
        text=True,
        capture_output=True,
    )


@pytest.mark.long
def test_finetune_learns_generates_unevenly_and_reloads(tmp_path):
    done = finetune("--steps", "2", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    before, sharded, reloaded = map(float, re.findall(r"([\d.]+) (?:before|sharded|reloaded)", done.stdout))
    assert sharded < before
    assert abs(sharded - reloaded) < 1e-4
    assert len(set(re.findall(r"stopped after (\d+) tokens", done.stdout))) == 2
    assert "Paris" in done.stdout


@pytest.mark.long
def test_finetune_fails_without_the_patches(tmp_path):
    done = finetune("--out", tmp_path, FSDP_COMPAT_DISABLE="all")
    assert done.returncode != 0
    assert "sharding" in done.stdout
    assert "before training" not in done.stdout


@pytest.mark.long
@pytest.mark.stacks("clients")
@pytest.mark.parametrize("fsdp", ["1", "2"])
def test_qlora_learns_resumes_and_merges(tmp_path, fsdp):
    done = finetune("--fsdp", fsdp, "--out", tmp_path, example="qlora.py")
    assert done.returncode == 0, done.stderr
    before, straight = map(float, re.findall(r"([\d.]+) (?:before|straight)", done.stdout))
    assert straight < before
