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


def seconds(patched: bool) -> float:
    script = SCRIPT.format(first_line="import fsdp_compat" if patched else "")
    return float(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)


def figures() -> Iterator[Figure]:
    seconds(patched=True)  # fills the bytecode and file caches
    times: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(PAIRS):
        for patched in (True, False) if pair % 2 else (False, True):
            times[patched].append(seconds(patched))
    yield from_pairs("Import of Trainer, patched / stock time", times[False], times[True], 1.02)
