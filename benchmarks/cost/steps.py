"""The time of a healthy Llama step under Trainer. A stock and a patched job take turns, one step each."""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from benchmarks.cost.figure import SIDES, Figure, from_pairs, result_of
from fsdp_compat.scenarios import jobs, rig, toys
from fsdp_compat.scenarios.launcher import Launcher

ROUNDS, STEPS, WARM_UP = 4, 18, 3
LAYERS, WIDTH, TOKENS = 8, 512, 256


def healthy_trainer(fsdp: int, steps: int, width: int = WIDTH, tokens: int = TOKENS) -> Any:
    jobs.launch(fsdp)
    ids = toys.tokens(rig.world(), tokens)
    model = toys.llama(layers=LAYERS, width=width, use_cache=False)
    batch = {"input_ids": ids, "labels": ids}
    return jobs.trainer(model, batch, max_steps=steps, max_grad_norm=1.0, learning_rate=1e-5)


class Turns(TrainerCallback):
    """Times each step, and passes the turn to the other job through a named pipe."""

    def __init__(self, side: str, starts: bool) -> None:
        self.pipes = {name == side: os.open(rig.scratch() / name, os.O_RDWR) for name in SIDES}
        self.times: list[float] = []
        if starts and rig.rank() == 0:
            os.write(self.pipes[True], b".")

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if rig.rank() == 0:
            os.read(self.pipes[True], 1)
            time.sleep(0.02)  # the other job is still fetching its next batch
        dist.barrier()
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if rig.has_gpu():
            torch.cuda.synchronize()
        dist.barrier()
        self.times.append(time.perf_counter() - self.start)
        if rig.rank() == 0:
            os.write(self.pipes[False], b".")


def timed_steps(fsdp: int, width: int, tokens: int, side: str, starts: bool) -> list[float]:
    trainer, turns = healthy_trainer(fsdp, STEPS, width, tokens), Turns(side, starts)
    trainer.add_callback(turns)
    trainer.train()
    return turns.times[WARM_UP:]


def one_round(launchers: dict[str, Launcher], shape: tuple[int, int, int], first: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        running = {}
        for side in SIDES:
            os.mkfifo(f"{folder}/{side}")
        for side, env in SIDES.items():
            job = (launchers[side], timed_steps, *shape, side, side == first)
            running[side] = pool.submit(result_of, *job, env=env, scratch=folder)
        return {side: future.result() for side, future in running.items()}


def figures() -> Iterator[Figure]:
    with Launcher() as one, Launcher() as other:
        # The toy model computes next to nothing, so its difference is the patches' own time in a step.
        for name, width, tokens, at_most in (("Llama", WIDTH, TOKENS, 1.01), ("toy", 32, 12, None)):
            for fsdp in (1, 2):
                times: dict[str, list[float]] = {side: [] for side in SIDES}
                for number in range(ROUNDS):
                    sides = list(SIDES)[:: 1 if number % 2 else -1]
                    launchers = dict(zip(sides, (one, other), strict=True))
                    for side, seconds in one_round(launchers, (fsdp, width, tokens), sides[0]).items():
                        times[side] += seconds
                what = f"FSDP{fsdp} {name} step, patched / stock time"
                yield from_pairs(what, times["stock"], times["patched"], at_most)
