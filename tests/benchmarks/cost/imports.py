"""The time that the import and its hooks add to a script that imports Trainer.

The two scripts of a pair run at once on one core, so that a change in the machine's speed hits both alike. Each reports
its processor time, the interpreter's start included.
"""

import os
import subprocess
import sys
from collections.abc import Iterator

from tests.benchmarks.cost.figure import Figure, from_pairs

PAIRS = 10
SCRIPT = """
import os, time
os.sched_setaffinity(0, [{core}])
{first_line}
from transformers import Trainer
print(time.process_time(), flush=True)
os._exit(0)
"""


def seconds_side_by_side(*first_lines: str) -> list[float]:
    core = max(os.sched_getaffinity(0))
    commands = [[sys.executable, "-c", SCRIPT.format(core=core, first_line=line)] for line in first_lines]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    return [float(process.communicate()[0]) for process in running]


def against_stock(what: str, first_line: str, at_most: float | None) -> Figure:
    pairs = []
    for number in range(PAIRS):
        order = 1 if number % 2 else -1
        pairs.append(seconds_side_by_side(*("", first_line)[::order])[::order])
    return from_pairs(what, [pair[0] for pair in pairs], [pair[1] for pair in pairs], at_most)


def figures() -> Iterator[Figure]:
    seconds_side_by_side("import fsdp_compat")  # fills the bytecode and file caches
    yield against_stock("Import of Trainer, patched / stock time", "import fsdp_compat", 1.03)
    yield against_stock("Import of Trainer, stock / stock time (the method's own error)", "", None)
