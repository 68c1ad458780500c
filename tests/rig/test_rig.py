"""The rig itself: jobs that need no patch are right on every stack, and a bad job ends in time."""

import os
import signal
import time

import psutil
import pytest
import torch.distributed as dist

import stacks
from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import Job, Launcher
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER


def healthy_trainer(fsdp):
    jobs.launch(fsdp)
    model, batch = toys.llama(), toys.lm_batch(4)
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch)
    trainer.train()
    assert trainer.accelerator.distributed_type == "FSDP"
    return reference.expect_weights(trainer.model_wrapped, want)


@pytest.mark.stacks(*stacks.PINS)
@pytest.mark.parametrize("disabled", ["all", ""])
@pytest.mark.parametrize("fsdp", [1, 2] if versions.matches(**FSDP2_TRAINER) else [1])
def test_a_healthy_job_is_right_with_and_without_patches(on_ranks, fsdp, disabled):
    if disabled and fsdp == 1 and stacks.current() in ("v4.46", "v4.53"):
        pytest.skip("this stack is pinned because its stock Trainer fails under FSDP1")
    on_ranks(healthy_trainer, fsdp, env={"FSDP_COMPAT_DISABLE": disabled})


def stall(how):
    (rig.scratch() / f"{os.getpid()}.pid").touch()
    rig.start()
    dist.barrier()
    if rig.rank() == 0:
        dist.barrier()
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "raises":
        raise KeyError("only here")
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "limits", "verdict"),
    [
        ("sleeps", {"timeout": 4}, "hang: still running"),
        ("sleeps", {"collective_timeout": 3}, "hang"),
        ("raises", {}, "crash: KeyError: 'only here'"),
        ("killed", {}, "crash: a rank died with status -9"),
    ],
)
def test_a_stalled_job_fails_and_leaves_no_process(launcher, tmp_path, how, limits, verdict):
    outcome = launcher.run(Job(stall, (how,), scratch=str(tmp_path), **limits))
    assert str(outcome).startswith(verdict)
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_closing_the_launcher_ends_its_server():
    before = set(psutil.Process().children(recursive=True))
    with Launcher():
        assert set(psutil.Process().children(recursive=True)) > before
    assert set(psutil.Process().children(recursive=True)) == before
