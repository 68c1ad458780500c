"""Run scenarios on the installed libraries and print how each case ends, without and with its patch."""

import argparse
import dataclasses
import sys

from fsdp_compat.engine import this_process
from fsdp_compat.rig.launcher import BACKENDS, VARIANTS, Launcher, why_unavailable
from fsdp_compat.scenarios.case import cases_of


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fsdp_compat.scenarios", description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID[:TEXT]", help="a patch or a job; TEXT picks cases by name")
    parser.add_argument("--patched", action="store_true", help="skip the runs without the patch")
    parser.add_argument("--log", action="store_true", help="print the ranks' output for every run")
    parser.add_argument("--backend", choices=BACKENDS, help="by default nccl if there is a GPU, or else gloo")
    parser.add_argument("--variant", choices=VARIANTS, help="add this to each job that has a place for it")
    options = parser.parse_args()
    if reason := why_unavailable(options.backend):
        parser.error(reason)
    wanted, broken = [], 0
    for word in options.ids or ["all"]:
        name, _, text = word.partition(":")
        try:
            wanted += [(status.id, text) for status in this_process.registry.status(name)]
        except ValueError as error:
            parser.error(str(error))
    with Launcher(options.backend) as launcher:
        for patch_id, text in wanted:
            for case in cases_of(patch_id):
                if text not in case.name or not case.runnable:
                    continue
                print(f"{patch_id}:{case.name}", flush=True)
                runs = {"without": case.without(patch_id), "with": case.patched(patch_id)}
                for side in ["with"] if options.patched else runs:
                    outcome = launcher.run(dataclasses.replace(runs[side], variant=options.variant))
                    print(f"  {side:8}{outcome.seconds:4.1f} s  {str(outcome)[:300]}", flush=True)
                    failed = side == "with" and not outcome.right
                    broken += failed
                    if options.log or failed:
                        print(outcome.log[-3500:], flush=True)
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
