"""Test the installed libraries for each fault, without and with its patch.

Runs tiny jobs on CPU ranks, or with --gpu on this machine's GPUs, and needs no network. Exits with 1 if a fault is
still there with the patches on.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import fsdp_compat
from fsdp_compat.engine import settings, versions
from fsdp_compat.engine.states import PatchStatus, State
from fsdp_compat.tools.commands.status import _fill

if TYPE_CHECKING:  # these import torch, which the other commands must not wait for
    from fsdp_compat.rig.launcher import Job, Outcome
    from fsdp_compat.scenarios.case import Case

INTERRUPTED = 130


class Verdict(str, enum.Enum):
    FIXED = "present and fixed"
    NOT_PRESENT = "not present"
    BROKEN = "still broken"
    NOT_CHECKED = "not checked"


@dataclasses.dataclass(frozen=True)
class Result:
    id: str
    verdict: Verdict
    case: str | None = None
    without_patch: str | None = None
    with_patch: str | None = None
    note: str | None = None
    log: str | None = None  # the end of the ranks' output, if the fault is still there


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="JOB|ID", help="check only these patches, with all their cases")
    parser.add_argument("--gpu", action="store_true", help="run the jobs on NCCL; the ranks can share one card")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts; progress goes to standard error")


def main(options: argparse.Namespace) -> int:
    from fsdp_compat.rig.launcher import Launcher

    try:
        statuses = fsdp_compat.status(*options.ids)
    except ValueError as error:
        print(f"fsdp_compat: {error}", file=sys.stderr)
        return 2
    screen = sys.stderr if options.json else sys.stdout
    installed = {package: versions.version_text(package) for package in versions.NEWEST_VERIFIED}
    found = ", ".join(f"{package} {version or 'absent'}" for package, version in installed.items())
    print(_fill(f"Checking {found}"), end="\n\n", file=screen, flush=True)
    results: list[Result] = []
    began, width = time.monotonic(), max(len(status.id) for status in statuses) + 2
    backend = "nccl" if options.gpu else "gloo"
    try:
        with Launcher(backend) as launcher:
            for number, status in enumerate(statuses, 1):
                counter = f"[{number}/{len(statuses)}]"
                print(f"{counter:8}{status.id:{width}}", end="", file=screen, flush=True)
                with contextlib.redirect_stdout(sys.stderr):
                    results.append(examine(status, launcher.run, thorough=bool(options.ids)))
                print(*_lines(results[-1], detailed=bool(options.ids)), sep="\n", file=screen, flush=True)
    except KeyboardInterrupt:
        print("interrupted", file=screen)
    except fsdp_compat.FsdpCompatError as error:
        print(f"\nfsdp_compat: {error}", file=sys.stderr)
        return 2
    seconds, complete = time.monotonic() - began, len(results) == len(statuses)
    print(f"\n{_summary(results, len(statuses), seconds)}", file=screen)
    if options.json:
        head = {"fsdp_compat": fsdp_compat.__version__, "versions": installed, "backend": backend, "complete": complete}
        print(json.dumps(head | {"seconds": round(seconds, 1), "results": list(map(vars, results))}, indent=2))
    return int(any(result.verdict is Verdict.BROKEN for result in results)) if complete else INTERRUPTED


def examine(status: PatchStatus, run: "Callable[[Job], Outcome]", thorough: bool) -> Result:
    """Run the patch's cases until one shows the fault or, if `thorough`, all of them."""
    from fsdp_compat.scenarios.case import cases_of

    unaffected = status.state in (State.NOT_NEEDED, State.ABSENT)
    try:
        cases = [case for case in cases_of(status.id) if case.runnable]
    except Exception as error:
        return Result(status.id, Verdict.BROKEN, note=f"its jobs cannot be loaded: {type(error).__name__}: {error}")
    if not cases and unaffected:
        return Result(status.id, Verdict.NOT_PRESENT, note=f"no job was run: {status.reason}")
    if not cases:
        return Result(status.id, Verdict.NOT_CHECKED, note="none of its jobs can run on these versions")

    shown: Result | None = None
    for case in cases if thorough or not unaffected else cases[:1]:
        before = run(case.without(status.id))
        if before.right and not thorough:
            continue
        after = run(_patched(case, status.id))
        result = Result(status.id, Verdict.FIXED, case.name, str(before), str(after), _remark(status))
        if not after.right:
            return dataclasses.replace(result, verdict=Verdict.BROKEN, log=after.log[-4000:])
        if not before.right:
            shown = shown or result
            if not thorough:
                break
    return shown or Result(status.id, Verdict.NOT_PRESENT, case.name, str(before))


def _patched(case: "Case", patch_id: str) -> "Job":
    """A patch that the user has turned off stays off, as it does in their job."""
    job = case.patched(patch_id)
    disabled = [job.env[settings.DISABLE], *settings.listed_ids(settings.DISABLE)]
    disabled += [status.id for status in fsdp_compat.status() if settings.ONLY in status.reason]
    return dataclasses.replace(job, env={**job.env, settings.DISABLE: ",".join(disabled)})


def _remark(status: PatchStatus) -> str | None:
    return None if status.state in (State.ACTIVE, State.PENDING) else f"the patch is not applied here: {status.reason}"


def _lines(result: Result, detailed: bool) -> Iterator[str]:
    yield result.verdict.value
    if detailed or result.verdict is Verdict.BROKEN:
        for label, text in ("job", result.case), ("without", result.without_patch), ("with", result.with_patch):
            if text:
                yield _fill(textwrap.shorten(text, 240), f"{'':8}{label:9}")
    if result.note and (detailed or result.verdict is not Verdict.NOT_PRESENT):
        yield _fill(result.note, " " * 8)


def _summary(results: list[Result], planned: int, seconds: float) -> str:
    counts = collections.Counter(result.verdict for result in results)
    parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]]
    if len(results) < planned:
        parts.append(f"{planned - len(results)} not reached")
    lines = [_fill(f"{', '.join(parts)}, in {seconds:.0f} s.")]
    if counts[Verdict.FIXED]:
        lines.append("To get the fixes, put `import fsdp_compat` at the top of the script.")
    if broken := [result.id for result in results if result.verdict is Verdict.BROKEN]:
        lines.append(f"For the ranks' output: python -m fsdp_compat doctor --json {broken[0]}")
    return "\n".join(lines)
