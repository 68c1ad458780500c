"""The results file, and what its outcomes say about each patch."""

import contextlib
import datetime
import enum
import fcntl
import json
import re
from collections.abc import Iterator
from typing import Any

from stacks import ROOT

PATH = ROOT / "tests" / "matrix" / "results.json"

# {environment: {"versions": {package: version}, "backends": {column: {patch id: measurement}}}}
Results = dict[str, Any]
# {"state": the patch's state, "date": ..., "cases": {case: {"stock" | "patched" | "without": kind of outcome}}}
Measurement = dict[str, Any]


class Verdict(enum.Enum):
    FIXED = "fixed"
    FIXED_BY_OTHERS = "others"
    NOT_AFFECTED = "not affected"
    RIGHT = "right"  # with the patches; stock was not run
    BROKEN = "**broken**"
    NOT_RUN = "not run"


def verdict(measurement: Measurement | None) -> Verdict:
    cases = list(measurement["cases"].values()) if measurement else []
    if not cases:
        return Verdict.NOT_RUN
    if any(case["patched"] != "right" for case in cases):
        return Verdict.BROKEN
    if not any("stock" in case for case in cases):
        return Verdict.RIGHT
    if any(case.get("without", "right") != "right" for case in cases):
        return Verdict.FIXED
    return Verdict.NOT_AFFECTED if all(case["stock"] == "right" for case in cases) else Verdict.FIXED_BY_OTHERS


def column(backend: str, variant: str | None) -> str:
    return f"{backend}+{variant}" if variant else backend


def load() -> Results:
    return json.loads(PATH.read_text() or "{}") if PATH.exists() else {}


def measured(results: Results, environment: str, pins: list[str], patch_id: str) -> dict[str, Measurement]:
    """Column -> measurement. What was measured on other versions than the pinned ones does not count."""
    entry = results.get(environment, {"versions": {}, "backends": {}})
    for package, _, version in (pin.partition("==") for pin in pins):
        if version and entry["versions"].get(package, version).partition("+")[0] != version:
            return {}
    return {backend: patches[patch_id] for backend, patches in entry["backends"].items() if patch_id in patches}


def of_benchmark(figures: list[str]) -> Measurement:
    return {"date": str(datetime.date.today()), "cases": {}, "figures": figures}


def store(environment: str, versions: dict[str, str], column: str, name: str, measurement: Measurement) -> None:
    """Add the measurement of one patch or benchmark."""
    with _editing() as results:
        if results.get(environment, {}).get("versions") != versions:
            results[environment] = {"versions": versions, "backends": {}}
        results[environment]["backends"].setdefault(column, {})[name] = measurement


def drop(environment: str, backend: str) -> None:
    with _editing() as results:
        columns = results.get(environment, {}).get("backends", {})
        for name in [name for name in columns if name.partition("+")[0] == backend]:
            del columns[name]


@contextlib.contextmanager
def _editing() -> Iterator[Results]:
    """Several stacks may be measured at once."""
    with PATH.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield (results := load())
        text = json.dumps(results, indent=1, sort_keys=True)
        one_case_a_line = re.sub(r'\{\s+("patched"[^{}]*?)\s+\}', lambda m: f"{{{' '.join(m[1].split())}}}", text)
        PATH.write_text(one_case_a_line + "\n")
