"""The time of a healthy Llama step under Trainer, in a stock and a patched job that run together."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch.distributed as dist
from transformers import TrainerCallback

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Launcher
from fsdp_compat.scenarios import jobs, toys
from tests.benchmarks.cost.figure import SIDES, Figure, from_pairs, result_of

ROUNDS, STEPS, WARM_UP = 6, 24, 4  # the patches watch a model's first three steps
LAYERS, WIDTH, TOKENS = 8, 512, 256
# Freed memory stays with the process, as on a GPU. Otherwise page faults scatter the ratios by several percent.
STEADY = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000", "PYTHONHASHSEED": "0"}


def healthy_trainer(fsdp: int, steps: int, width: int = WIDTH, tokens: int = TOKENS) -> Any:
    jobs.launch(fsdp)
    ids = toys.tokens(rig.world(), tokens)
    model = toys.llama(layers=LAYERS, width=width, use_cache=False)
    batch = {"input_ids": ids, "labels": ids}
    return jobs.trainer(model, batch, max_steps=steps, max_grad_norm=1.0, learning_rate=1e-5)


class Stopwatch(TrainerCallback):
    """Signals to the other job through a named pipe."""

    def __init__(self, side: str) -> None:
        self.pipes = {name == side: os.open(rig.scratch() / name, os.O_RDWR) for name in SIDES}
        self.times: list[float] = []

    def signal(self) -> None:
        if rig.rank() == 0:
            os.write(self.pipes[False], b".")

    def wait(self) -> None:
        if rig.rank() == 0:
            os.read(self.pipes[True], 1)
        dist.barrier()


class InTurns(Stopwatch):
    """Wall time, waits included, while the other job rests."""

    def __init__(self, side: str, starts: bool) -> None:
        super().__init__(side)
        if not starts:
            self.signal()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.wait()
        time.sleep(0.02)  # the other job is still fetching its next batch
        dist.barrier()
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        rig.synchronize()
        dist.barrier()
        self.times.append(time.perf_counter() - self.start)
        self.signal()


class SideBySide(Stopwatch):
    """Processor time, while each rank shares a core with its twin, so that a change in speed hits both jobs alike."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        cores = sorted(os.sched_getaffinity(0))
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [cores[rig.rank() % len(cores)]])

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.signal()
        self.wait()
        self.start = time.process_time()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.process_time() - self.start)


def seconds_a_step(trainer: Any, stopwatch: Stopwatch) -> float:
    trainer.add_callback(stopwatch)
    trainer.train()
    return statistics.mean(stopwatch.times[WARM_UP:])


def llama_step(fsdp: int, side: str, starts: bool) -> float:
    return seconds_a_step(healthy_trainer(fsdp, STEPS), SideBySide(side))


def llama_step_by_the_clock(fsdp: int, side: str, starts: bool) -> float:
    """An accelerator's time is not the processor's."""
    return seconds_a_step(healthy_trainer(fsdp, STEPS if rig.has_gpu() else WARM_UP + 1), InTurns(side, starts))


def toy_step(fsdp: int, side: str, starts: bool) -> float:
    """This model computes next to nothing, so the difference is all that the patches add, collectives included."""
    return seconds_a_step(healthy_trainer(fsdp, STEPS, width=32, tokens=12), InTurns(side, starts))


def one_round(launchers: dict[str, Launcher], step: Callable[..., float], fsdp: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        running: dict[str, Any] = {}
        for side in SIDES:
            os.mkfifo(f"{folder}/{side}")
        for side, launcher in launchers.items():
            job = (launcher, step, fsdp, side, not running)
            running[side] = pool.submit(result_of, *job, env=SIDES[side], scratch=folder)
        return {side: future.result() for side, future in running.items()}


def compare(step: Callable[..., float], what: str, at_most: float | None, backend: str, count: int) -> Iterator[Figure]:
    with mock.patch.dict(os.environ, STEADY), Launcher(backend) as one, Launcher(backend) as other:
        for fsdp in (1, 2):
            rounds = []
            for number in range(count):
                sides = list(SIDES)[:: 1 if number % 2 else -1]
                rounds.append(one_round(dict(zip(sides, (one, other), strict=True)), step, fsdp))
            stock, patched = ([times[side] for times in rounds] for side in SIDES)
            yield from_pairs(f"FSDP{fsdp} {what}", stock, patched, at_most)


def figures() -> Iterator[Figure]:
    yield from compare(llama_step, "Llama step, patched / stock processor time", 1.01, "gloo", ROUNDS)
    yield from compare(toy_step, "toy step, patched / stock wall time", 1.01, "gloo", ROUNDS)


def on_device(backend: str) -> Iterator[Figure]:
    """The simulation's times mean nothing, so there it only shows that the benchmark runs."""
    count = 4 if backend == "nccl" else 1
    return compare(llama_step_by_the_clock, "Llama step, patched / stock wall time", None, backend, count)
