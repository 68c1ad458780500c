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
# If only the patched half was run on that date, "stock_date" is when the other two were.
Measurement = dict[str, Any]


class Verdict(enum.Enum):
    FIXED = "fixed"
    FIXED_BY_OTHERS = "fixed by others"
    NOT_AFFECTED = "not affected"
    RIGHT = "right"  # with the patches; some case was not run on stock
    BROKEN = "**broken**"
    NOT_RUN = "not run"


def verdict(measurement: Measurement | None) -> Verdict:
    cases = list(measurement["cases"].values()) if measurement else []
    if not cases:
        return Verdict.NOT_RUN
    if any(case["patched"] != "right" for case in cases):
        return Verdict.BROKEN
    if any(case.get("without", "right") != "right" for case in cases):
        return Verdict.FIXED
    if not all("stock" in case for case in cases):
        return Verdict.RIGHT
    return Verdict.NOT_AFFECTED if all(case["stock"] == "right" for case in cases) else Verdict.FIXED_BY_OTHERS


def stock_date(measurement: Measurement) -> str | None:
    if not any("stock" in case for case in measurement["cases"].values()):
        return None
    return measurement.get("stock_date", measurement["date"])


def column(backend: str, variant: str | None) -> str:
    return f"{backend}+{variant}" if variant else backend


def load() -> Results:
    with _locked(fcntl.LOCK_SH) as results:
        return results


def measured(results: Results, environment: str, pins: list[str], patch_id: str) -> dict[str, Measurement]:
    """Column -> measurement. What was measured on other versions than the pinned ones does not count."""
    entry = results.get(environment, {"versions": {}, "backends": {}})
    for package, _, version in (pin.partition("==") for pin in pins):
        if version and entry["versions"].get(package, version).partition("+")[0] != version:
            return {}
    return {backend: patches[patch_id] for backend, patches in entry["backends"].items() if patch_id in patches}


def of_benchmark(figures: list[str]) -> Measurement:
    return {"date": str(datetime.date.today()), "cases": {}, "figures": figures}


def store(environment: str, versions: dict[str, str], column: str, name: str, measurement: Measurement) -> Measurement:
    """Add the measurement of one patch or benchmark. A case that was run patched only keeps its earlier stock half."""
    with _editing() as results:
        if results.get(environment, {}).get("versions") != versions:
            results[environment] = {"versions": versions, "backends": {}}
        stored = results[environment]["backends"].setdefault(column, {})
        stored[name] = _with_stock_half(measurement, stored[name]) if name in stored else measurement
        return stored[name]


def _with_stock_half(measurement: Measurement, earlier: Measurement) -> Measurement:
    if stock_date(measurement) or not stock_date(earlier):
        return measurement
    cases = {name: earlier["cases"].get(name, {}) | kinds for name, kinds in measurement["cases"].items()}
    return measurement | {"cases": cases, "stock_date": stock_date(earlier)}


def drop(environment: str, backend: str) -> None:
    with _editing() as results:
        columns = results.get(environment, {}).get("backends", {})
        for name in [name for name in columns if name.partition("+")[0] == backend]:
            del columns[name]


@contextlib.contextmanager
def _locked(mode: int) -> Iterator[Results]:
    """Several workers, and several stacks, may be measuring at once."""
    with PATH.open() as file:
        fcntl.flock(file, mode)
        yield json.load(file)


@contextlib.contextmanager
def _editing() -> Iterator[Results]:
    with _locked(fcntl.LOCK_EX) as results:
        yield results
        text = json.dumps(results, indent=1, sort_keys=True)
        one_case_a_line = re.sub(r'\{\s+("patched"[^{}]*?)\s+\}', lambda m: f"{{{' '.join(m[1].split())}}}", text)
        PATH.write_text(one_case_a_line + "\n")
