"""A save is killed at each of its file operations in turn. What is left resumes exactly, or is refused by name."""

import errno
import itertools
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import reference, saving


def kill_at(number, run):
    """From now on, count the ranks' operations under `run`, and kill them all at this one."""
    pids, counter = from_every_rank(os.getpid()), os.open(f"{run}.count", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def operation(truncates=None):
        os.write(counter, b".")
        if os.lseek(counter, 0, os.SEEK_CUR) == number:
            if truncates:
                os.close(os.open(truncates, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                os.kill(pid, signal.SIGKILL)

    def writing(path):
        operation()
        operation(truncates=path)

    def audit(event, args):
        inside = bool(args) and isinstance(args[0], str | Path) and str(args[0]).startswith(f"{run}/")
        if event == "open" and inside and args[1] and args[2] & (os.O_WRONLY | os.O_RDWR):
            writing(args[0])
        is_deletion = event in ("os.remove", "os.rmdir") and (inside or args[1] != -1)  # rmtree uses descriptors
        if is_deletion or (inside and (event == "os.rename" or (event == "os.mkdir" and not os.path.exists(args[0])))):
            operation()

    def save(value, file, *args, stock=torch.save, **kwargs):  # it opens its file in C++
        if isinstance(file, str | Path):
            writing(file)
        stock(value, file, *args, **kwargs)

    sys.addaudithook(audit)
    torch.save = save


def refuse_renames():
    def refuse(source, target, rename=os.replace):
        if "/run" in str(source):
            raise OSError(errno.ENOSYS, "Function not implemented")
        rename(source, target)

    os.rename = os.replace = refuse


class Loop:
    """Saves with `save_state`. A hook and a registered object each keep the step, in files of their own."""

    def __init__(self, flags, run):
        self.numbered, self.folder, self.step = "numbered" in flags, f"{run}/last", 0
        project = ProjectConfiguration(run, automatic_checkpoint_naming=self.numbered, total_limit=1)
        self.loop = saving.Loop(flags, project_config=project)
        self.loop.accelerator.register_for_checkpointing(self)
        if "hook" in flags:
            self.loop.accelerator.register_save_state_pre_hook(self.write_step)

    def write_step(self, models, weights, folder):
        Path(folder, f"step-{rig.rank()}").write_text(str(self.step))

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def save(self, steps, arm):
        self.loop.train(steps)
        self.step = self.loop.accelerator.project_configuration.iteration = steps
        arm()
        self.loop.accelerator.save_state(self.folder)

    def resume(self, folder):
        self.loop.accelerator.load_state(folder or (None if self.numbered else self.folder))
        hooked = [file.read_text() for file in Path(self.folder).glob("step-*")]
        self.loop.train(1)
        return self.loop.model, [self.step, *hooked]


class Trainer:
    def __init__(self, flags, run):
        self.flags, self.run = flags, run

    def save(self, steps, arm):
        # The second run has another rate, so that its checkpoint cannot pass for the first one's.
        last = 1 if "overwritten" in self.flags else steps
        options = {"save_strategy": "steps", "save_steps": last, "save_total_limit": 1}
        options |= {"max_steps": last, "learning_rate": steps / 100}
        trainer = saving.trainer(self.flags, output_dir=self.run, **options)
        arm()
        trainer.train()

    def resume(self, folder):
        trainer = saving.trainer(self.flags, output_dir=self.run, max_steps=3)
        trainer.train(resume_from_checkpoint=folder or True)
        return trainer.model, []


def script(flags, run):
    return (Trainer if "trainer" in flags else Loop)(flags, run)


def save(fsdp, flags, run, steps, killed_at):
    saving.launch(fsdp, flags)
    if "no-rename" in flags:
        refuse_renames()
    script(flags, run).save(steps, lambda: kill_at(killed_at, run))
    dist.barrier()


def resume(flags, run, folder=None):
    """What a resumed job ends with, or the error with which it is refused."""
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model, rest = script(flags, run).resume(folder)
    except (FsdpCompatError, ValueError, IndexError, FileNotFoundError) as error:
        # With no folder at all, the libraries speak for themselves.
        assert run in str(error) or not list(Path(run).glob("**/checkpoint_*")), error
        return "refused", []
    result = repr([sum(value.double().square().sum().item() for value in reference.weights(model).values()), *rest])
    return result, [str(warning.message) for warning in said]


def judge(fsdp, flags, whole, killed):
    saving.launch(fsdp, flags)
    exact = {resume(flags, run)[0] for run in whole}
    assert len(exact - {"refused"}) == len(whole)
    outcomes = []
    for run in killed:
        outcome, said = resume(flags, run)
        assert outcome in exact | {"refused"}, f"{run} resumes as neither checkpoint"
        outcomes.append((outcome == "refused", any("never finished. Resuming from" in line for line in said)))
        folders = sorted(Path(run).glob("**/checkpoint[-_]?"))
        if len(folders) > 1:
            for folder in folders:
                assert resume(flags, run, str(folder))[0] in exact | {"refused"}, f"{folder} resumes as neither"
    return outcomes


@pytest.mark.parametrize(
    ("fsdp", "flags", "may_lose_all"),
    [
        (1, "new", True),
        pytest.param(2, "overwritten+sharded+hook", True, marks=pytest.mark.long),
        (1, "overwritten+no-rename", True),
        pytest.param(1, "numbered", False, marks=pytest.mark.long),
        pytest.param(1, "trainer", False, marks=pytest.mark.long),
        pytest.param(1, "trainer+overwritten", False, marks=pytest.mark.long),
    ],
)
def test_a_kill_at_every_file_operation(launcher, on_ranks, tmp_path, fsdp, flags, may_lose_all):
    flags, earlier = f"{flags}+dropout", tmp_path / "run-earlier"
    earlier.mkdir()
    whole = [] if "new" in flags else [str(earlier)]
    for run in whole:
        on_ranks(save, fsdp, flags, run, 1, 0)
    killed = []
    for number in itertools.count(1):
        run = str(shutil.copytree(earlier, tmp_path / f"run-{number}"))
        outcome = launcher.run(Job(save, (fsdp, flags, run, 2, number)))
        if outcome.right:
            break
        assert "status -9" in outcome.detail, f"{outcome}\n{outcome.log}"
        killed.append(run)
    assert len(killed) > 10
    refused, said = zip(*on_ranks(judge, fsdp, flags, [*whole, run], killed, timeout=600)[0], strict=True)
    assert any(refused) == may_lose_all
    assert any(said) != may_lose_all
