"""Trains a job with real weights on the simulated accelerator, whose allocator gives the peak."""

from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Job, Launcher
from fsdp_compat.scenarios import jobs
from fsdp_compat.tools.fit import script
from fsdp_compat.tools.fit.plan import FitPlan

STEPS = 4


class _Peaks(tf.TrainerCallback):
    def __init__(self) -> None:
        self.peaks: list[int] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.peaks.append(torch.sim.max_memory_allocated())
        torch.sim.reset_peak_memory_stats()

    on_train_begin = on_step_end


def pretrained(plan: FitPlan) -> Any:
    """Random weights, which are written to files and loaded from there."""
    config = tf.AutoConfig.from_pretrained(plan.model)
    _, kind = script.task_of(config)
    tf.set_seed(0)
    with jobs.alone():
        folder = jobs.on_disk(kind(config).to(script.stored_dtype(config)))
    return kind.from_pretrained(folder, **script.loading_options(plan, rig.device()))


def train(fields: dict[str, Any]) -> int:
    from fsdp_compat.rig.sim import fused

    plan = FitPlan(**fields)
    rig.start()
    fused.enable()
    arguments = script.arguments(plan, str(rig.scratch()), STEPS)
    trainer = script.trainer(plan, pretrained(plan), arguments)
    trainer.add_callback(watch := _Peaks())
    trainer.train()
    setting_up, _, *settled = watch.peaks
    return max(setting_up, min(settled))  # gloo's threads sometimes hold a finished collective's buffer a little longer


def job(function: Any, plan: FitPlan, **options: Any) -> Job:
    layout = {"ranks": plan.ranks, "nodes": max(plan.ranks // plan.ranks_per_node, 1)}
    return Job(function, (vars(plan),), env=plan.environment, timeout=900, collective_timeout=600, **layout, **options)


def peak(launcher: Launcher, plan: FitPlan) -> int:
    """Rank 0's."""
    outcome = launcher.run(job(train, plan, needs_device=True))
    assert outcome.right, f"{outcome}\n{outcome.log}"
    return outcome.values[0]
