"""Run drawn jobs on one process, on stock libraries and patched. Exits with 1 if the patches harm one."""

import argparse
import collections
import sys

import stacks
from fsdp_compat.rig.launcher import Launcher
from tests.differential.draw import twin_of
from tests.differential.trial import PRELOAD, Trial, try_seed


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def verdict(trial: Trial) -> str:
    if trial.alone.fault:
        return "fails on one process"
    if trial.harm:
        return "HARM"
    if trial.patched.fault:
        return "SILENTLY WRONG" if trial.is_silently_wrong else "still wrong"
    return "fixed" if trial.stock.fault else "right"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=seeds, default=[range(500)], metavar="SEED[-SEED]")
    parser.add_argument("--log", action="store_true", help="print the ranks' output")
    options = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    with Launcher("gloo", preload=PRELOAD) as launcher:
        for seed in (seed for chosen in options.seeds for seed in chosen):
            trial = try_seed(launcher, seed)
            counts[verdict(trial)] += 1
            runs = {"alone": trial.alone, "stock": trial.stock, "patched": trial.patched}
            runs |= {f"{twin_of(seed)} twin": trial.twin} if trial.twin else {}
            seconds = " + ".join(f"{run.outcome.seconds:.1f}" for run in runs.values())
            print(f"{seed}: {verdict(trial)}: {trial.recipe} ({seconds} s)", flush=True)
            details = {name: run.fault for name, run in runs.items()} | {"harm": trial.harm}
            details["stock, unrounded"] = trial.stock_unrounded and trial.stock_unrounded.fault
            details["printed"] = ", ".join(trial.patched.said)
            if trial.harm or trial.patched.fault:
                details["again"] = f'nox -s "differential({stacks.current() or "latest"})" -- {seed} --log'
            for name, text in details.items():
                print(f"    {name}: {text}\n" if text else "", end="", flush=True)
            for name, run in runs.items() if options.log else ():
                print(f"=== {name}\n{run.outcome.log}")
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return int(counts["HARM"] + counts["SILENTLY WRONG"] + counts["fails on one process"] > 0)


if __name__ == "__main__":
    sys.exit(main())
