"""The README's main job, on the pretrained model."""

import os
import re
import subprocess
import sys

import stacks


def finetune(*args, **env):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    return subprocess.run(
        ["timeout", "600", *torchrun, stacks.ROOT / "examples" / "finetune.py", *args],
        env=os.environ | {"PYTHONPATH": str(stacks.ROOT), **env},
        text=True,
        capture_output=True,
    )


def test_it_learns_generates_unevenly_and_reloads(tmp_path):
    done = finetune("--steps", "2", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    before, sharded, reloaded = map(float, re.findall(r"([\d.]+) (?:before|sharded|reloaded)", done.stdout))
    assert sharded < before
    assert abs(sharded - reloaded) < 1e-4
    assert len(set(re.findall(r"stopped after (\d+) tokens", done.stdout))) == 2
    assert "Paris" in done.stdout


def test_it_fails_without_the_patches(tmp_path):
    done = finetune("--out", tmp_path, FSDP_COMPAT_DISABLE="all")
    assert done.returncode != 0
    assert "sharding" in done.stdout
    assert "before training" not in done.stdout
