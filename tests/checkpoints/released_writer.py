"""Runs in a checkout of a released commit, on its code. It takes a job from each line of its input."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

try:  # 04c864c
    from fsdp_compat.selftest import rig
    from fsdp_compat.selftest.rig.launcher import Job, Launcher
    from fsdp_compat.selftest.scenarios import jobs, reference, saving, toys
except ModuleNotFoundError:  # 11e4cb5
    from fsdp_compat.scenarios.launcher import Job, Launcher

    from fsdp_compat.scenarios import jobs, reference, rig, saving, toys


def checkpoint(fsdp, flags):
    saving.launch(fsdp, flags)
    saving.checkpointed(flags)


def other_optimizer(fsdp, settings, options):
    torch.compiler.set_stance("force_eager")
    jobs.launch(fsdp, **settings)
    model = toys.llama(width=128, layers=1)
    trainer = jobs.trainer(model, toys.lm_batch(4), save_strategy="steps", save_steps=3, **options)
    trainer.train()
    torch.save(reference.weights(trainer.model), rig.scratch() / f"want{rig.rank()}.pt")


def kill_at(is_fatal):
    """Kill every rank at the first audit event for which this is true."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())

    def audit(event, args):
        if is_fatal(event, args):
            for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                os.kill(pid, signal.SIGKILL)

    sys.addaudithook(audit)


def begins_the_optimizer(event, args):
    """Full files are opened in C++, so `torch.save` raises an event of its own."""
    return (
        event in ("open", "os.mkdir", "torch.save")
        and "optimizer" in os.path.basename(str(args[0]))
        and is_ours(args[0])
    )


def is_ours(path):
    return str(path).startswith(str(rig.scratch()))


def audit_torch_save():
    def save(value, file, *args, stock=torch.save, **kwargs):
        sys.audit("torch.save", file)
        stock(value, file, *args, **kwargs)

    torch.save = save


def save_state_twice(fsdp, flags, is_numbered, is_fatal):
    saving.launch(fsdp, flags)
    project = ProjectConfiguration(str(rig.scratch()), automatic_checkpoint_naming=is_numbered, total_limit=1)
    loop, folder = saving.Loop(flags, project_config=project), str(rig.scratch() / "last")
    loop.train(1)
    loop.accelerator.save_state(folder)
    loop.train(1)
    kill_at(is_fatal)
    loop.accelerator.save_state(folder)


def killed_while_writing(fsdp, flags, is_numbered):
    audit_torch_save()
    save_state_twice(fsdp, flags, is_numbered, begins_the_optimizer)


def killed_while_moving(fsdp, flags):
    def moves_the_weights_in(event, args):
        return event == "os.rename" and str(args[1]).startswith(str(rig.scratch() / "last" / "pytorch_model_fsdp"))

    save_state_twice(fsdp, flags, False, moves_the_weights_in)


def killed_while_replacing(fsdp, flags):
    audit_torch_save()
    saving.launch(fsdp, flags)
    (saving.checkpointed(flags) / "notes.txt").write_text("mine")
    kill_at(begins_the_optimizer)
    saving.checkpointed(flags, learning_rate=1.0)


if __name__ == "__main__":
    with Launcher() as launcher:
        for line in sys.stdin:
            job, arguments, scratch = json.loads(line)
            outcome = launcher.run(Job(f"released_writer:{job}", arguments, scratch=scratch))
            print(json.dumps([outcome.right, outcome.detail, outcome.log]), flush=True)
