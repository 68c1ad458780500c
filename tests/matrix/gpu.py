"""Run the scenarios and benchmarks on NCCL with the installed libraries, and record them in the results file.

One card is enough, and no network is needed. The most valuable work comes first, and what is on record is skipped, so
a run that was cut short goes on where it stopped.
Exits with 1 if a cell is broken, 2 with no GPU, and 3 if work is left.
"""

import argparse
import sys
import time
from typing import NamedTuple

import fsdp_compat
import stacks
from fsdp_compat import Harm
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import VARIANTS, Launcher, why_unavailable
from tests.benchmarks.cost import memory, steps
from tests.matrix import measure, render, results

BENCHMARKS = {"peak": memory.healthy_step, "t5": memory.lora_on_t5, "step": steps.on_device}
CORE = ("cache-pytree", "accelerate-state-dict", "generate-synced-gpus", "tied-meta-init")


class Item(NamedTuple):
    name: str  # a patch id or a benchmark
    variant: str | None = None
    is_brief: bool = False  # only the first case, patched

    @property
    def seconds(self) -> int:
        """How much of a piece must be left for it to start."""
        return 30 if self.is_brief else 120 if self.name in BENCHMARKS else 240

    def is_done(self, measurement: results.Measurement | None) -> bool:
        """A brief measurement is one that has no case on stock."""
        if not measurement or self.is_brief or self.variant or self.name in BENCHMARKS:
            return bool(measurement)
        return all("stock" in case for case in measurement["cases"].values())


def work() -> list[Item]:
    statuses = sorted(fsdp_compat.status(), key=lambda one: list(Harm).index(one.patch.harm))
    others = [one for one in statuses if one.id not in CORE]
    return [
        *map(Item, CORE),
        *(Item(one.id, is_brief=True) for one in others if one.patch.harm is Harm.SILENTLY_WRONG),
        Item("step"),
        *(Item(one.id) for one in others),
        Item("peak"),
        *([Item("t5")] if versions.version_text("peft") else []),
        *(Item(one.id, variant) for variant in VARIANTS for one in statuses),
    ]


def benchmark(name: str, backend: str) -> results.Measurement:
    try:
        figures = [str(figure) for figure in BENCHMARKS[name](backend)]
    except SystemExit as failure:  # one of its jobs has failed, which must not cost the work after it
        print(f"{name}: {failure}", file=sys.stderr)
        return results.of_benchmark([]) | {"cases": {name: {"patched": "crash"}}}
    print(*figures, sep="\n", flush=True)
    return results.of_benchmark(figures)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, help="run one piece, which ends within about this time")
    parser.add_argument("--again", action="store_true", help="first drop what is on record for this back end")
    parser.add_argument("--backend", choices=("nccl", "sim"), default="nccl", help="sim rehearses it without a GPU")
    options, began = parser.parse_args(), time.monotonic()
    if reason := why_unavailable(options.backend):
        print(f"Nothing was run: {reason}. `--backend sim` runs on the simulated accelerator.", file=sys.stderr)
        return 2
    environment = stacks.current() or " ".join(f"{name}=={version}" for name, version in measure.INSTALLED.items())
    if options.again:
        results.drop(environment, options.backend)

    def on_record(item: Item) -> results.Measurement | None:
        entry = results.load().get(environment, {})
        columns = entry["backends"] if entry.get("versions") == measure.INSTALLED else {}
        return columns.get(results.column(options.backend, item.variant), {}).get(item.name)

    with Launcher(options.backend) as launcher:
        left = [item for item in work() if not item.is_done(on_record(item))]
        while left:
            name, variant, is_brief = left.pop(0)
            if name in BENCHMARKS:
                results.store(environment, measure.INSTALLED, options.backend, name, benchmark(name, options.backend))
            else:
                extent = measure.Extent.FIRST_PATCHED if is_brief else measure.Extent.BOTH_HALVES
                measure.record(launcher, environment, fsdp_compat.status(name, load=True)[0], variant, extent)
            if left and options.minutes and time.monotonic() - began + left[0].seconds > 60 * options.minutes:
                break
    render.write()
    broken = {
        (item.name, item.variant) for item in work() if results.verdict(on_record(item)) is results.Verdict.BROKEN
    }
    print(f"{len(work()) - len(left)} of {len(work())} items are on record, {len(broken)} of them broken.")
    if left:
        print("Run the same command again for the next piece.")
    return 1 if broken else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
