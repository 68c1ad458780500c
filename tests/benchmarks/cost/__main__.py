"""Measure stock against patched, and exit with 1 if a target is missed."""

import argparse
import sys

from fsdp_compat.engine import versions
from tests.benchmarks.cost import exporting, generation, imports, memory, ranks, saving, steps, wrapping

BENCHMARKS = {
    "import": imports.figures,
    "step": steps.figures,
    "peak": memory.healthy_step,
    "cache": memory.lora_with_cache,
    "t5": memory.lora_on_t5,
    "wrap": wrapping.figures,
    "generate": generation.figures,
    "host": saving.host_memory,
    "save": saving.times,
    "ranks": ranks.figures,
    "export": exporting.figures,
}

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.cost", description=__doc__)
parser.add_argument("names", nargs="+", choices=BENCHMARKS)
names = parser.parse_args().names
print(", ".join(f"{package} {versions.version_text(package)}" for package in versions.NEWEST_VERIFIED))
missed = False
for name in names:
    for figure in BENCHMARKS[name]():
        print(figure, flush=True)
        missed |= figure.missed
sys.exit(missed)
