"""Measure `fit`, and exit with 1 if a target is missed. `accuracy` is for the stack `clients`, `cache` for `v4.54`."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from fsdp_compat.tools.fit import procedure
from tests.benchmarks.fit import others, real
from tests.benchmarks.fit.jobs import CASES, Case

MIB = 1 << 20


def accuracy(folder: Path) -> bool:
    print("| Job | Real, MiB | `fit` | FSDPMemTracker | `estimate-memory` |\n|---|--:|--:|--:|--:|")
    errors = []
    with procedure.launch() as launcher:
        for case in CASES:
            plan = procedure.plan_of(case.parsed(folder), launcher)
            estimate, held = procedure.measure(launcher, plan), real.peak(launcher, plan)
            errors.append(estimate.bytes["peak"] / held - 1)
            tracked = "FSDP2 only"
            if estimate.explain["fsdp"] == 2:
                outcome = launcher.run(real.job(others.tracked, plan))
                tracked = f"{outcome.values[0] / held - 1:+.1%}" if outcome.right else "no figure"
            cells = (
                case,
                f"{held / MIB:.2f}",
                f"{errors[-1]:+.1%}",
                tracked,
                f"{others.estimated(plan) / held - 1:+.0%}",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\n{len(errors)} jobs; the largest error is {max(errors, key=abs):+.2%}, and the target is 5%")
    return max(map(abs, errors)) <= 0.05


def cache(folder: Path) -> bool:
    gathered = []
    with procedure.launch() as launcher:
        for label, stock in (("stock", "--stock"), ("patched", "")):
            case = Case("llama-70b", None, 512, f"--lora-rank 16 --dtype bfloat16 {stock}", ranks=8, batch_size=1)
            estimate = procedure.fit(case.parsed(folder), launcher).estimate
            gathered.append(estimate.most_bytes["gathered"])
            print(f"{label}: peak {estimate.bytes['peak'] / 2**30:.1f} GiB, gathered {gathered[-1] / 2**30:.1f} GiB")
    return gathered[0] > 10 * gathered[1]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int  # of all the processes, among which a shared page is divided
    resident: int  # the same, but with a shared page counted in each


def speed(folder: Path) -> bool:
    """The whole command, three times for each number of ranks in turn."""
    runs: dict[int, list[Cost]] = {64: [], 1024: []}
    for ranks in [*runs] * 3:
        runs[ranks].append(cost := _cost(Case("llama-70b", None, 8192, "", ranks, batch_size=1).words(folder)))
        memory = f"{cost.memory / 1e9:.2f} GB ({cost.resident / 1e9:.2f} GB with shared pages in each process)"
        print(f"{ranks} ranks: {cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU seconds, {memory}", flush=True)
    few, many = (min(cost.cpu_seconds for cost in costs) for costs in runs.values())
    targets = {
        "under a minute": all(cost.seconds < 60 for cost in runs[64] + runs[1024]),
        "under 2 GB": all(cost.memory < 2e9 for cost in runs[64] + runs[1024]),
        "1,024 ranks take no more CPU time than 64": many <= few,
    }
    print("\n".join(f"{name}: {'met' if is_met else 'MISSED'}" for name, is_met in targets.items()))
    return all(targets.values())


def _cost(words: list[str]) -> Cost:
    before, began, memory, resident = sum(os.times()[2:4]), time.monotonic(), 0, 0
    command = psutil.Popen([sys.executable, "-m", "fsdp_compat", "fit", *words], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):  # a process has just ended
            found = [each.memory_full_info() for each in (command, *command.children(recursive=True))]
            memory = max(memory, sum(each.pss for each in found))
            resident = max(resident, sum(each.rss for each in found))
        time.sleep(0.3)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, words)
    return Cost(time.monotonic() - began, sum(os.times()[2:4]) - before, memory, resident)


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (accuracy, cache, speed)}
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.fit", description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not benchmarks[parser.parse_args().name](Path(scratch)))
