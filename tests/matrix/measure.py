"""Run the scenarios on the installed libraries, stock and patched, and add the outcomes to the results file."""

import argparse
import dataclasses
import datetime
import sys

import fsdp_compat
import stacks
from fsdp_compat import State
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import BACKENDS, VARIANTS, Job, Launcher, Outcome
from fsdp_compat.scenarios.case import Case, cases_of
from tests.matrix import errors, results
from tests.matrix.results import Measurement, Verdict

INSTALLED = {package: versions.version_text(package) or "absent" for package in versions.NEWEST_VERIFIED}


def measure(launcher: Launcher, status: fsdp_compat.PatchStatus, variant: str | None, is_brief: bool) -> Measurement:
    """A variant runs patched only: it shows whether the fix holds, and the plain job shows the fault.

    So does a brief measurement, which stops after the first case.
    """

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
        if is_brief:
            cases[case.name] = {"patched": patched.kind}
            break
        if variant:
            cases |= {case.name: {"patched": patched.kind}} if patched.is_varied or not patched.right else {}
            continue
        kinds = cases[case.name] = {"stock": run(case.without("all")).kind, "patched": patched.kind}
        # On stock, a job may meet another patch's fault. One failure with only this patch off settles whose it is.
        if kinds["stock"] != "right" and not settled:
            kinds["without"] = run(case.without(status.id)).kind
            settled = kinds["without"] != "right"
    return {"state": status.state.value, "date": str(datetime.date.today()), "cases": cases}


def record(
    launcher: Launcher, environment: str, status: fsdp_compat.PatchStatus, variant: str | None, is_brief: bool = False
) -> Verdict:
    measurement, column = measure(launcher, status, variant, is_brief), results.column(launcher.backend, variant)
    results.store(environment, INSTALLED, column, status.id, measurement)
    print(f"{environment}  {column}  {status.id}: {results.verdict(measurement).value}", flush=True)
    return results.verdict(measurement)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.measure", description=__doc__)
    parser.add_argument("environment", help="the name to file the outcomes under")
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these patches")
    parser.add_argument("--backend", choices=BACKENDS, help="by default nccl if there is a GPU, or else gloo")
    parser.add_argument("--variant", choices=VARIANTS)
    options = parser.parse_intermixed_args()
    with Launcher(options.backend) as launcher:
        statuses = fsdp_compat.status(*options.ids, load=True)
        verdicts = [record(launcher, options.environment, status, options.variant) for status in statuses]
        if options.environment in stacks.PINS and launcher.backend == "gloo" and not options.variant:
            for status in statuses:
                errors.record(launcher, options.environment, status.id)
    return int(Verdict.BROKEN in verdicts)


if __name__ == "__main__":
    sys.exit(main())
