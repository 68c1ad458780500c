"""Run the scenarios on the installed libraries, stock and patched, and add the outcomes to the results file."""

import argparse
import contextlib
import dataclasses
import datetime
import enum
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import fsdp_compat
import stacks
from fsdp_compat import State
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import BACKENDS, VARIANTS, Job, Launcher, Outcome
from fsdp_compat.scenarios.case import Case, cases_of
from tests.matrix import errors, results
from tests.matrix.results import Measurement, Verdict

INSTALLED = {package: versions.version_text(package) or "absent" for package in versions.NEWEST_VERIFIED}


class Extent(enum.Enum):
    BOTH_HALVES = enum.auto()
    PATCHED = enum.auto()
    FIRST_PATCHED = enum.auto()  # only the first case


def measure(launcher: Launcher, status: fsdp_compat.PatchStatus, variant: str | None, extent: Extent) -> Measurement:
    """A variant runs patched only: it shows whether the fix holds, and the plain job shows the fault."""

    def run(job: Job) -> Outcome:
        return launcher.run(dataclasses.replace(job, variant=variant))

    def fits(case: Case) -> bool:
        return case.runnable and variant not in case.not_with and not (case.needs_device and launcher.backend == "gloo")

    cases: dict[str, dict[str, str]] = {}
    settled = status.state not in (State.ACTIVE, State.OFF)
    for case in filter(fits, cases_of(status.id)):
        patched = run(case.patched(status.id))
        if not patched.right:
            print(f"{status.id}:{case.name}: {patched}\n{patched.log[-3000:]}", file=sys.stderr)
        elif variant and not patched.is_varied:
            continue
        kinds = cases[case.name] = {"patched": patched.kind}
        if extent is Extent.FIRST_PATCHED:
            break
        if variant or extent is Extent.PATCHED:
            continue
        kinds["stock"] = run(case.without("all")).kind
        # On stock, a job may meet another patch's fault. One failure with only this patch off settles whose it is.
        if kinds["stock"] != "right" and not settled:
            kinds["without"] = run(case.without(status.id)).kind
            settled = kinds["without"] != "right"
    return {"state": status.state.value, "date": str(datetime.date.today()), "cases": cases}


def record(
    launcher: Launcher, environment: str, status: fsdp_compat.PatchStatus, variant: str | None, extent: Extent
) -> Verdict:
    measurement, column = measure(launcher, status, variant, extent), results.column(launcher.backend, variant)
    verdict = results.verdict(results.store(environment, INSTALLED, column, status.id, measurement))
    print(f"{environment}  {column}  {status.id}: {verdict.value}\n", end="", flush=True)  # one write for each line
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.measure", description=__doc__)
    parser.add_argument("environment", help="the name to file the outcomes under")
    parser.add_argument("ids", nargs="*", metavar="JOB|ID", help="only these patches")
    parser.add_argument("--backend", choices=BACKENDS, help="by default nccl if there is a GPU, or else gloo")
    parser.add_argument("--variant", choices=VARIANTS)
    parser.add_argument("--patched", action="store_true", help="run the patched half only, and keep the stored other")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="patches to measure at once (default: 1)")
    options = parser.parse_intermixed_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.environment in stacks.PINS and options.environment != stacks.current():
        parser.error(f"these libraries are not the stack {options.environment}, whose results they would replace")
    extent = Extent.PATCHED if options.patched else Extent.BOTH_HALVES
    idle: queue.SimpleQueue[Launcher] = queue.SimpleQueue()

    def record_on_idle_launcher(status: fsdp_compat.PatchStatus) -> Verdict:
        launcher = idle.get()
        try:
            return record(launcher, options.environment, status, options.variant, extent)
        finally:
            idle.put(launcher)

    with contextlib.ExitStack() as launchers:
        for _ in range(options.workers):
            idle.put(launcher := launchers.enter_context(Launcher(options.backend)))
        statuses = fsdp_compat.status(*options.ids, load=True)
        for status in statuses:
            cases_of(status.id)  # the libraries' lazy imports are not safe in threads
        with ThreadPoolExecutor(options.workers) as workers:
            verdicts = list(workers.map(record_on_idle_launcher, statuses))
        has_run_stock_on_cpu = launcher.backend == "gloo" and not (options.variant or options.patched)
        if has_run_stock_on_cpu and options.environment in stacks.PINS:
            for status in statuses:
                errors.record(launcher, options.environment, status.id)
    return int(Verdict.BROKEN in verdicts)


if __name__ == "__main__":
    sys.exit(main())
