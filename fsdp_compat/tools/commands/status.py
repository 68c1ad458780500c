"""Sum up the patches' states here, list a job's patches, or describe one.

Imports the patched modules, so it shows what a job really gets. Exits with 1 if a needed patch failed.
"""

import argparse
import collections
import contextlib
import json
import os
import platform
import sys
import textwrap
from typing import Any

import fsdp_compat
from fsdp_compat.engine import settings, versions
from fsdp_compat.engine.record import JOBS, Kind, Patch, Target
from fsdp_compat.engine.states import PatchStatus, State

WIDTH = 80
FAULTY = (State.FAILED, State.DISPLACED)
CHANGED = "A changed target has the code of no verified release. `doctor ID` tests its patch here."
KINDS = {
    Kind.REPAIR: "it makes a library's function do what that function says",
    Kind.RESCUE: "it acts only in a call that would end with an error or a hang",
    Kind.STOP: "it ends a job that is going wrong, with an error that gives the way out",
}


def configure(parser: argparse.ArgumentParser) -> None:
    described = f"a job to list ({', '.join(JOBS)}), or a patch whose symptom, cause, ranges and link to show"
    parser.add_argument("ids", nargs="*", metavar="JOB|ID", help=described)
    parser.add_argument("--all", action="store_true", help="list every patch, with its state, reason and purpose")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")


def main(options: argparse.Namespace) -> int:
    names = [settings.canonical(name) for name in options.ids]
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # the import of a target there is ours, not the user's
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a library that prints on import must not spoil the JSON
            statuses = fsdp_compat.status(*names, load=True)
    except (ValueError, fsdp_compat.FsdpCompatError) as error:
        print(f"fsdp_compat: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    if options.json:
        print(json.dumps(as_json(statuses), indent=2))
    elif not names:
        print(table(statuses) if options.all else overview(statuses))
    else:
        listed = [status for status in statuses if options.all or status.patch.job in names]
        described = [details(status) for status in statuses if status.id in names or "all" in names]
        print("\n\n".join([table(listed), *described] if listed else described))
    return int(any(status.state in FAULTY for status in statuses))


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
    plain = ("job", "fixes", "symptom", "cause", "upstream", "opt_in", "collective", "needs", "after")
    return {name: getattr(patch, name) for name in plain} | {
        "kind": patch.kind.value,
        "harm": patch.harm.value,
        "affects": {package: str(affected) for package, affected in patch.affects.items()},
        "targets": [_target(target) for target in patch.targets],
    }


def overview(statuses: list[PatchStatus]) -> str:
    """One screen, unless much has gone wrong."""
    lines = [_installed(), "", _fill(f"{len(statuses)} patches: {_counts(statuses)}."), ""]
    for job in JOBS:
        lines.append(_fill(_counts([status for status in statuses if status.patch.job == job]), f"{job:13}"))
    if concerns := _concerns(statuses):
        lines += ["", "Needs attention:", *(_fill(concern, "- ") for concern in concerns)]
    else:
        lines += ["", "Nothing needs attention."]
    return "\n".join([*lines, "", "For the patches: python -m fsdp_compat status JOB, status ID or status --all"])


def _concerns(statuses: list[PatchStatus]) -> list[str]:
    """Patches that share a cause share a line."""
    off = {status.id for status in statuses if status.state in (State.DISABLED, State.FAILED)}
    by_cause = collections.defaultdict(list)
    for status in statuses:
        if status.state in (*FAULTY, State.DISABLED):
            by_cause[f"{status.state.value}: {status.reason}."].append(status.id)
        elif status.state is State.ACTIVE and off.intersection(status.patch.needs):
            by_cause["may not work, since a needed patch is off."].append(status.id)
        if status.changed:
            by_cause[f"target changed. {CHANGED}"].append(status.id)
    return [*_unverified(), *(f"{_some_of(ids)}: {cause}" for cause, ids in by_cause.items())]


def _some_of(ids: list[str]) -> str:
    return ", ".join(ids) if len(ids) <= 4 else f"{', '.join(ids[:3])} and {len(ids) - 3} more"


def table(statuses: list[PatchStatus]) -> str:
    id_width = max(len(status.id) for status in statuses) + 2
    state_width = max(len(status.state.value) for status in statuses) + 2
    lines = [_installed(), *_unverified(), "", f"{'PATCH':{id_width}}{'STATE':{state_width}}REASON"]
    for status in statuses:
        reason = f"{status.reason}; target changed" if status.changed else status.reason
        lines.append(_fill(reason, f"{status.id:{id_width}}{status.state.value:{state_width}}"))
        lines.append(_fill(status.patch.fixes, "    "))
    if any(status.changed for status in statuses):
        lines += ["", _fill(CHANGED)]
    return "\n".join([*lines, "", _fill(f"{_counts(statuses)}. For more: python -m fsdp_compat status ID")])


def _installed() -> str:
    found = [f"{name}\xa0{versions.version_text(name) or 'absent'}" for name in versions.NEWEST_VERIFIED]
    return _fill(", ".join([f"fsdp_compat {fsdp_compat.__version__}", *found])).replace("\xa0", " ")


def _unverified() -> list[str]:
    return [
        f"{package} is newer than the newest verified release, {release}."
        for package, release in versions.NEWEST_VERIFIED.items()
        if versions.is_unverified(package)
    ]


def _counts(statuses: list[PatchStatus]) -> str:
    counts = collections.Counter(status.state for status in statuses)
    return ", ".join(f"{counts[state]} {state.value}" for state in State if counts[state])


def details(status: PatchStatus) -> str:
    patch = status.patch
    rows = {
        "State": [f"{status.state.value}: {status.reason}"],
        "Job": [patch.job],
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
