"""Run the scenarios on the installed libraries, stock and patched, and add the outcomes to the results file."""

import argparse
import datetime
import sys

import fsdp_compat
from fsdp_compat import State, versions
from fsdp_compat.scenarios import rig
from fsdp_compat.scenarios.case import cases_of
from fsdp_compat.scenarios.launcher import Launcher
from matrix import results
from matrix.results import Measurement, Verdict


def measure(launcher: Launcher, status: fsdp_compat.PatchStatus) -> Measurement:
    cases: dict[str, dict[str, str]] = {}
    settled = status.state not in (State.ACTIVE, State.OFF)
    for case in (case for case in cases_of(status.id) if case.runnable):
        patched = launcher.run(case.patched(status.id))
        if not patched.right:
            print(f"{status.id}:{case.name}: {patched}\n{patched.log[-3000:]}", file=sys.stderr)
        kinds = cases[case.name] = {"stock": launcher.run(case.without("all")).kind, "patched": patched.kind}
        # On stock, a job may meet another patch's fault. One failure with only this patch off settles whose it is.
        if kinds["stock"] != "right" and not settled:
            kinds["without"] = launcher.run(case.without(status.id)).kind
            settled = kinds["without"] != "right"
    return {"state": status.state.value, "date": str(datetime.date.today()), "cases": cases}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix.measure", description=__doc__)
    parser.add_argument("environment", help="the name to file the outcomes under")
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these patches")
    options = parser.parse_args()
    installed = {package: versions.version_text(package) or "absent" for package in versions.NEWEST_VERIFIED}
    verdicts = []
    with Launcher() as launcher:
        for status in fsdp_compat.status(*options.ids, load=True):
            measurement = measure(launcher, status)
            results.store(options.environment, installed, "nccl" if rig.has_gpu() else "gloo", status.id, measurement)
            verdicts.append(results.verdict(measurement))
            print(f"{options.environment}  {status.id}  {status.state.value}: {verdicts[-1].value}", flush=True)
    return int(Verdict.BROKEN in verdicts)


if __name__ == "__main__":
    sys.exit(main())
