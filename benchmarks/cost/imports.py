"""The time that the import and its hooks add to a script that imports Trainer."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.cost.figure import Figure, from_pairs

PAIRS = 20
SCRIPT = """
import os, time
start = time.perf_counter()
{first_line}
from transformers import Trainer
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""
# With the libraries loaded, the import does at once the work that its hooks would do later.
OWN_SHARE = """
import os, time
start = time.perf_counter()
from transformers import Trainer
stock = time.perf_counter() - start
import fsdp_compat
print((time.perf_counter() - start) / stock, flush=True)
os._exit(0)
"""


def printed_by(script: str) -> float:
    return float(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)


def seconds(patched: bool) -> float:
    return printed_by(SCRIPT.format(first_line="import fsdp_compat" if patched else ""))


def figures() -> Iterator[Figure]:
    seconds(patched=True)  # fills the bytecode and file caches
    times: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(PAIRS):
        for patched in (True, False) if pair % 2 else (False, True):
            times[patched].append(seconds(patched))
    yield from_pairs("Import of Trainer, patched / stock time", times[False], times[True], 1.02)
    ratios = sorted(printed_by(OWN_SHARE) for _ in range(5))
    detail = f"{len(ratios)} processes, {ratios[0]:.3f} to {ratios[-1]:.3f}"
    yield Figure("Import of Trainer and then fsdp_compat / Trainer alone, in one process", ratios[2], 1.02, detail)
