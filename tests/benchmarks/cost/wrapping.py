"""How the patches' own time in `accelerator.prepare` grows with the number of modules."""

import dataclasses
import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fsdp_compat.engine import settings, this_process
from fsdp_compat.engine.record import Wrap
from fsdp_compat.engine.registry import Registry, discover
from fsdp_compat.fsdp import tracking
from fsdp_compat.rig.launcher import Launcher
from fsdp_compat.scenarios import jobs
from tests.benchmarks.cost.figure import SIDES, Figure, from_pairs, result_of

EXPERTS, SMALL, LARGE, REPEATS = 83, 6, 60, 7


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(4, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4, bias=False), nn.SiLU(), nn.Linear(4, 4, bias=False)) for _ in range(EXPERTS)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.experts[int(self.router(hidden).sum(0).argmax())](hidden)


class Mixture(nn.Sequential):
    _no_split_modules = ["Block"]


class Clock:
    """Counts the time inside wrappers, less the time inside the originals that they call."""

    def __init__(self) -> None:
        self.seconds, self.running, self.since = 0.0, False, 0.0

    def switch(self, running: bool) -> bool:
        now, before = time.thread_time(), self.running
        self.seconds += (now - self.since) * before
        self.running, self.since = running, now
        return before

    def call(self, running: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self.switch(running)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(before)

    def timed(self, target: Any) -> Any:
        if not isinstance(target, Wrap):
            return target

        @functools.wraps(target.wrapper)
        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            untimed = functools.wraps(original)(lambda *a, **k: self.call(False, original, *a, **k))
            return self.call(True, target.wrapper, untimed, *args, **kwargs)

        return dataclasses.replace(target, wrapper=wrapper)


def prepare_times(fsdp: int, blocks: int, is_timed: bool) -> dict[str, float]:
    clock = Clock()
    if is_timed:
        del os.environ[settings.DISABLE]
        base, *patches = (
            dataclasses.replace(p, targets=tuple(map(clock.timed, p.targets))) for p in (tracking.BASE, *discover())
        )
        this_process.registry = Registry(patches, base)
        this_process.registry.apply()
    jobs.launch(fsdp)
    jobs.prepare(Mixture(Block(), Block()))  # pays for the imports
    gc.disable()  # a collection lands on whoever happens to be running
    clock.seconds, total, count = 0.0, 0.0, LARGE // blocks
    for _ in range(count):  # so that both sizes are timed for equally long, and meet the same noise
        model = Mixture(*(Block() for _ in range(blocks)))
        modules, start = len(list(model.modules())), time.perf_counter()
        jobs.prepare(model)
        total += time.perf_counter() - start
    return {"modules": modules, "own": clock.seconds / count, "total": total / count}


def figures() -> Iterator[Figure]:
    with Launcher() as launcher:
        for fsdp in (1, 2):
            runs = [
                [result_of(launcher, prepare_times, fsdp, size, True, env=SIDES["stock"]) for size in (SMALL, LARGE)]
                for _ in range(REPEATS)
            ]
            small, large = sorted(runs, key=lambda pair: pair[1]["own"] / pair[0]["own"])[REPEATS // 2]
            detail = ", ".join(f"{run['own']:.3f} s for {run['modules']} modules" for run in (small, large))
            what = f"FSDP{fsdp} wrap, growth of the patches' own time with 10 times the modules"
            yield Figure(what, large["own"] / small["own"], 12, detail)
            yield whole_prepare(launcher, fsdp)


def whole_prepare(launcher: Launcher, fsdp: int) -> Figure:
    totals: dict[str, list[float]] = {side: [] for side in SIDES}
    for number in range(REPEATS):
        for side in list(SIDES)[:: 1 if number % 2 else -1]:
            totals[side].append(result_of(launcher, prepare_times, fsdp, LARGE, False, env=SIDES[side])["total"])
    return from_pairs(f"FSDP{fsdp} prepare, patched / stock", totals["stock"], totals["patched"], 1.15)
