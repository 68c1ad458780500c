"""Record the error in which each scenario ends without its patch, for `why`. Runs only the cases that crash here."""

import argparse
import json
import re
import sys
from typing import Any

import stacks
from fsdp_compat.rig.launcher import Launcher, Outcome
from fsdp_compat.scenarios.case import Case, cases_of, scenario_modules
from fsdp_compat.tools.why import stock_errors
from tests.matrix import results

TRACEBACK = re.compile(r"^Traceback \(most recent call last\):.*\n((?: .*\n)+)(\S.*(?:(?<=:)\n\t.*)?)", re.MULTILINE)
FRAME = re.compile(r'  File "(.+)", line \d+, in (\S+)\n(?:    (.*))?')
# Frames that only pass a call on, and differ from release to release.
RELAYS = re.compile(
    r"_contextlib|eval_frame|/_ops\.py|/tensor/_(dispatch|sharding_prop)"
    r"|(_call_impl|:inner|:wrapper|:wrapped_func|:_use_grad|:_p_assert|__torch_(dispatch|function)__)$"
)
COLOUR = re.compile(r"\x1b\[\d*m")


def crashes(found: results.Results, stack: str, patch_id: str, case: Case) -> bool:
    """Whether the matrix saw the case crash on this stack. If it has not run the case there, whether it may."""
    columns = results.measured(found, stack, [], patch_id)
    seen = [columns[name]["cases"].get(case.name) for name in ("gloo", "sim") if name in columns]
    if kinds := [one.get("without", one["stock"]) for one in seen if one and "stock" in one]:
        return "crash" in kinds
    return stack in case.proven_on and not case.fails_with.lstrip("^").startswith("wrong")


def error_of(case: Case, outcome: Outcome) -> dict[str, Any]:
    """Empty if no library's error shows the case's fault: the job ran to its end, or this package stopped it."""
    if outcome.kind != "crash" or not (fault := re.search(case.fails_with, str(outcome))):
        return {}
    for stack, message in reversed(TRACEBACK.findall(outcome.log)):
        *_, (file, _, code) = frames = FRAME.findall(stack)
        is_raised = code.startswith(("raise", "assert"))
        if (is_raised and "site-packages" not in file) or not re.search(case.fails_with, message + stack):
            continue
        names = [f"{file.partition('site-packages/')[2]}:{name}" for file, name, _ in frames]
        names = [name for name in names if not name.startswith(":") and not RELAYS.search(name)]
        # The entries of a list of errors say more than its heading.
        message = COLOUR.sub("", message.rpartition("\t")[2]).strip()
        return {
            "error": re.sub(r"/\S+/scratch/", "/", message)[:400],
            "frames": list(dict.fromkeys(names[:1] + names[-2:])),
            "is_raised": is_raised,
        }
    return {"error": fault[0], "frames": [], "is_raised": False} if "a rank died" in outcome.detail else {}


def record(launcher: Launcher, stack: str, patch_id: str) -> None:
    """A case keeps the error of the newest stack on which it was run."""
    found, order = results.load(), list(stacks.PINS)
    cases, before = cases_of(patch_id), stock_errors.load().get(patch_id, {})
    errors = {case.name: before[case.name] for case in cases if case.name in before}
    for case in cases:
        is_newest = order.index(stack) <= order.index(errors.get(case.name, {}).get("stack", stack))
        if case.runnable and is_newest and crashes(found, stack, patch_id, case):
            error = error_of(case, launcher.run(case.without(patch_id)))
            if error or stack in case.proven_on:
                errors[case.name] = {"stack": stack, **error}
    store(patch_id, errors)


def store(patch_id: str, errors: dict[str, Any]) -> None:
    everything, ids = stock_errors.load() | {patch_id: errors}, scenario_modules()
    kept = {name: cases for name, cases in everything.items() if cases and name in ids}
    text = json.dumps(kept, indent=1, sort_keys=True)
    one_case_a_line = re.sub(r"\n {3,}|\n  (?=\})", " ", text)
    stock_errors.PATH.write_text(one_case_a_line + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.errors", description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these patches")
    ids = parser.parse_args().ids or list(scenario_modules())
    if unknown := set(ids) - set(scenario_modules()):
        parser.error(f"no such patch: {', '.join(sorted(unknown))}. `python -m fsdp_compat status` lists them.")
    if not (stack := stacks.current()):
        parser.error("these libraries are no stack of stacks.txt. Use a Python under .nox, or `nox -s matrix`.")
    with Launcher("gloo") as launcher:
        for patch_id in ids:
            record(launcher, stack, patch_id)
    return 0


if __name__ == "__main__":
    sys.exit(main())
