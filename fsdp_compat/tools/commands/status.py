"""List the patches and their states here, or describe one.

Imports the patched modules, so it shows what a job really gets. Exits with 1 if a needed patch failed.
"""

import argparse
import collections
import contextlib
import json
import platform
import sys
import textwrap
from typing import Any

import fsdp_compat
from fsdp_compat.engine import versions
from fsdp_compat.engine.record import Kind, Patch, Target
from fsdp_compat.engine.states import PatchStatus, State

WIDTH = 80
KINDS = {
    Kind.REPAIR: "it makes a library's function do what that function says",
    Kind.RESCUE: "it acts only in a call that would end with an error or a hang",
    Kind.STOP: "it ends a job that is going wrong, with an error that gives the way out",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="show this patch's symptom, cause, ranges and link")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")


def main(options: argparse.Namespace) -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a library that prints on import must not spoil the JSON
            statuses = fsdp_compat.status(*options.ids, load=True)
    except (ValueError, fsdp_compat.FsdpCompatError) as error:
        print(f"fsdp_compat: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    if options.json:
        print(json.dumps(as_json(statuses), indent=2))
    else:
        print("\n\n".join(map(details, statuses)) if options.ids else table(statuses))
    return int(any(status.state in (State.FAILED, State.DISPLACED) for status in statuses))


def as_json(statuses: list[PatchStatus]) -> dict[str, Any]:
    return {
        "fsdp_compat": fsdp_compat.__version__,
        "python": platform.python_version(),
        "versions": {package: versions.version_text(package) for package in versions.NEWEST_VERIFIED},
        "unverified": list(filter(versions.is_unverified, versions.NEWEST_VERIFIED)),
        "patches": [
            {"id": s.id, "state": s.state.value, "reason": s.reason, "changed": s.changed, **_record(s.patch)}
            for s in statuses
        ],
    }


def _record(patch: Patch) -> dict[str, Any]:
    plain = ("fixes", "symptom", "cause", "upstream", "opt_in", "collective", "needs", "after")
    return {name: getattr(patch, name) for name in plain} | {
        "kind": patch.kind.value,
        "harm": patch.harm.value,
        "affects": {package: str(affected) for package, affected in patch.affects.items()},
        "targets": [_target(target) for target in patch.targets],
    }


def table(statuses: list[PatchStatus]) -> str:
    found = [f"{name}\xa0{versions.version_text(name) or 'absent'}" for name in versions.NEWEST_VERIFIED]
    lines = [_fill(", ".join([f"fsdp_compat {fsdp_compat.__version__}", *found])).replace("\xa0", " ")]
    for package in filter(versions.is_unverified, versions.NEWEST_VERIFIED):
        lines.append(f"{package} is newer than the newest verified release, {versions.NEWEST_VERIFIED[package]}.")
    id_width = max(len(status.id) for status in statuses) + 2
    state_width = max(len(status.state.value) for status in statuses) + 2
    lines += ["", f"{'PATCH':{id_width}}{'STATE':{state_width}}REASON"]
    for status in statuses:
        lines.append(
            _fill(
                status.reason + "; target changed" * bool(status.changed),
                f"{status.id:{id_width}}{status.state.value:{state_width}}",
            )
        )
        lines.append(_fill(status.patch.fixes, "    "))
    if any(status.changed for status in statuses):
        lines += ["", _fill("A changed target has the code of no verified release. `doctor ID` tests its patch here.")]
    counts = collections.Counter(status.state.value for status in statuses)
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    return "\n".join([*lines, "", _fill(f"{summary}. For more: python -m fsdp_compat status ID")])


def details(status: PatchStatus) -> str:
    patch = status.patch
    rows = {
        "State": [f"{status.state.value}: {status.reason}"],
        "Fixes": [patch.fixes],
        "Symptom": [patch.symptom],
        "Kind": [f"{patch.kind.value}: {KINDS[patch.kind]}"],
        "Harm": [patch.harm.value],
        "Cause": patch.cause.split("\n\n"),
        "Affects": [f"{package} {affected}" for package, affected in patch.affects.items()],
        "Targets": [_target(target) for target in patch.targets],
        "Changed": list(status.changed),
        "Needs": [", ".join(patch.needs) or "no other patch"],
        "Traffic": [patch.collective or "adds no collective"],
        "Upstream": [patch.upstream or "no report known"],
    }
    lines = [patch.id]
    for label, paragraphs in rows.items():
        for number, text in enumerate(paragraphs):
            lines.append(_fill(text, f"  {'' if number else label:10}", keep_words=label == "Upstream"))
    return "\n".join(lines)


def _target(target: Target) -> str:
    when = ", ".join(f"{package} {affected}" for package, affected in target.when.items())
    return f"{target.modules[0]} {target.attribute}" + (f" ({when})" if when else "")


def _fill(text: str, lead: str = "", keep_words: bool = False) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=not keep_words,
        break_on_hyphens=False,
    )
