"""Turns the command's options into a plan, refuses what cannot be measured, and has the plan run."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator

from fsdp_compat.engine import settings, versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.rig.launcher import Job, Launcher
from fsdp_compat.tools.fit.advice import Search
from fsdp_compat.tools.fit.plan import FitPlan
from fsdp_compat.tools.fit.report import Estimate, FitReport
from fsdp_compat.tools.verify import launch_config

_RANK = "fsdp_compat.tools.fit.rank"
_TIMEOUT, _MOST_TOKENS = 1800, 1 << 24
_OTHER_PARALLELISM = {"TP": "tensor", "CP": "context", "SP": "sequence"}


def launch() -> Launcher:
    return Launcher("gloo", preload=[_RANK])


def fit(options: argparse.Namespace, launcher: Launcher) -> FitReport:
    def try_out(changed: FitPlan, words: str) -> Estimate | None:
        print(f"fit: trying {words}", file=sys.stderr, flush=True)
        try:
            return measure(launcher, changed)
        except FsdpCompatError as error:
            print(f"fit:   {error}", file=sys.stderr, flush=True)
            return None

    plan = plan_of(options, launcher)
    report = FitReport(plan, measure(launcher, plan), options.gpu_memory)
    if report.fits is False:
        report.changes.extend(Search(plan, report.estimate, options.gpu_memory, try_out).changes())
    return report


def plan_of(options: argparse.Namespace, launcher: Launcher) -> FitPlan:
    given = {field.name: value for field in dataclasses.fields(FitPlan) if (value := vars(options).get(field.name))}
    given["model"] = options.model
    names = (settings.DISABLE, settings.ONLY, settings.ENABLE)
    plan = FitPlan(**given, switches={name: os.environ[name] for name in names if name in os.environ})
    if options.config is not None:
        outcome = launcher.run(Job(read_config, (os.path.abspath(options.config), plan.ranks), ranks=1))
        if not outcome.right:
            reason = outcome.detail.removeprefix("FsdpCompatError: ")
            raise FsdpCompatError(f"{options.config} cannot be used: {reason}")
        launch, per_node = outcome.values[0]
        plan = dataclasses.replace(plan, launch=launch, ranks_per_node=options.ranks_per_node or per_node)
    if reason := next(_refusals(plan), ""):
        raise FsdpCompatError(reason)
    return plan


def read_config(path: str, ranks: int) -> tuple[dict[str, str], int]:
    """The config's variables, and its ranks to a machine. This runs as a job, where accelerate is loaded already."""
    variables, config = launch_config.environment(path, ranks), launch_config.read(path)
    machines, processes = (int(config.get(name) or 1) for name in ("num_machines", "num_processes"))
    if machines < 2:
        return variables, FitPlan.ranks_per_node
    return variables, max((processes if processes > 1 else ranks) // machines, 1)


def measure(launcher: Launcher, plan: FitPlan) -> Estimate:
    outcome = launcher.run(Job(f"{_RANK}:run", (vars(plan),), ranks=1, env=plan.environment, timeout=_TIMEOUT))
    if outcome.right:
        return Estimate(**outcome.values[0])
    kind, _, reason = outcome.detail.partition(": ")
    if kind == "FsdpCompatError":
        raise FsdpCompatError(reason)
    hint = "Try it without --stock" if plan.stock else "`verify --shrink` tells whether it fails on real tensors too"
    raise FsdpCompatError(f"the job cannot be measured, since it stops with: {outcome.detail.rstrip('.')}. {hint}.")


def _refusals(plan: FitPlan) -> Iterator[str]:
    if not versions.matches(torch=versions.Range("2.4")):
        yield "it needs torch 2.4 or later."
    if plan.batch_size * plan.sequence_length > _MOST_TOKENS:
        yield f"a rank's batch may have at most {_MOST_TOKENS:,} tokens. --batch-size is for one rank, not for all."
    if plan.lora_rank and not module_exists("peft"):
        yield "--lora-rank needs peft. Install it."
    if (plan.load_in_4bit or plan.lora_targets) and not plan.lora_rank:
        yield f"{'--load-in-4bit' if plan.load_in_4bit else '--lora-targets'} is for LoRA. Give --lora-rank too."
    if plan.load_in_4bit and not module_exists("bitsandbytes"):
        yield "--load-in-4bit needs bitsandbytes. Install it."
    if (plan.optimizer or "").startswith("paged_"):
        yield "a paged optimizer moves its state as memory runs short, so it has no fixed peak. Name an unpaged one."
    if not plan.launch:
        return
    if plan.launch.get("ACCELERATE_USE_FSDP") != "true":
        yield "the config is not for FSDP. Set `distributed_type: FSDP` in it."
    if plan.launch.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        yield "fp8 cannot be measured, since its kernels need a GPU. Set `mixed_precision: bf16` for a figure without."
    if plan.launch.get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO":
        yield "torch.compile cannot be measured. Take `dynamo_config` out of the config for the uncompiled figure."
    if plan.launch.get("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD") == "true":
        yield "fsdp_activation_checkpointing_offload cannot be measured. Turn it off for a figure without."
    for short, name in _OTHER_PARALLELISM.items():
        if plan.launch.get(f"PARALLELISM_CONFIG_{short}_SIZE", "1") != "1":
            yield f"{name} parallelism cannot be measured. Keep only the data-parallel sizes in parallelism_config."
