"""The report, as plain data and as one screen of text."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass
from typing import Any

_WIDTH = 80
_MOST_ROWS = 8


@dataclass(frozen=True)
class Bytes:
    per_rank: int
    unsharded: int


@dataclass(frozen=True)
class UnitRow:
    """Units of one class and size whose paths differ only in numbers. The sizes are those of one of them."""

    path: str
    kind: str
    count: int
    parameters: int
    gathered_bytes: int


@dataclass(frozen=True)
class Finding:
    id: str
    problem: str
    fix: str


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    fsdp: int | None  # 1 or 2; None if the model is not sharded
    rank: int
    ranks: int
    parameters: int
    trainable: int
    settings: dict[str, str]
    units: list[UnitRow]
    parameters_outside_units: int
    weights: Bytes
    buffers: Bytes
    gradients: Bytes  # once a backward pass has run
    optimizer_state: Bytes | None  # None if there is no optimizer, or its state cannot be foreseen
    optimizer_state_expected: bool  # no step has run yet, so the figure is what the first will allocate
    most_gathered_bytes: int
    findings: list[Finding]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"activations_counted": False}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Report":
        """This is the reverse of `to_dict`."""
        own = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
        for name in ("weights", "buffers", "gradients", "optimizer_state"):
            own[name] = own[name] and Bytes(**own[name])
        own["units"] = [UnitRow(**row) for row in own["units"]]
        own["findings"] = [Finding(**finding) for finding in own["findings"]]
        return cls(**own)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        sections = heading_lines(self), unit_lines(self), _memory(self), finding_lines(self)
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def size(count: float) -> str:
    return _scaled(count, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def number(count: float) -> str:
    return _scaled(count, 1000, ("", "K", "M", "B", "T"))


def _scaled(count: float, base: int, suffixes: tuple[str, ...]) -> str:
    power = sum(count >= base**power for power in range(1, len(suffixes)))
    return f"{count / base**power:.{min(power, 1)}f}{suffixes[power]}"


def heading_lines(report: Report) -> list[str]:
    how = f"under FSDP{report.fsdp}" if report.fsdp else "not sharded"
    frozen = f" ({number(report.trainable)} trainable)" if report.trainable < report.parameters else ""
    place, count = f"rank {report.rank} of {report.ranks}", f"{number(report.parameters)} parameters{frozen}"
    settings = [f"{name}={value}" for name, value in report.settings.items()]
    return listed([report.model, how, place, count]) + listed(settings, "  ")


def listed(items: list[str], lead: str = "") -> list[str]:
    """Break lines only between items."""
    lines = wrapped(", ".join(item.replace(" ", "\xa0") for item in items), lead)
    return [line.replace("\xa0", " ") for line in lines]


def unit_lines(report: Report) -> list[str]:
    if not report.units:
        return []
    largest = sorted(report.units, key=lambda row: -row.count * row.parameters)
    shown = set(largest[: _MOST_ROWS - (len(largest) > _MOST_ROWS)])
    rows: list[tuple[object, ...]] = [("UNIT", "COUNT", "PARAMS EACH", "GATHERED")]
    for row in filter(shown.__contains__, report.units):
        rows.append((f"{row.path or 'root'} ({row.kind})", row.count, number(row.parameters), size(row.gathered_bytes)))
    if rest := largest[len(shown) :]:
        rows.append(("others, at most", sum(row.count for row in rest), number(max(r.parameters for r in rest)), ""))
    if report.parameters_outside_units:
        rows.append(("in no unit, so whole on every rank", "", number(report.parameters_outside_units), ""))
    return [f"{_tail(str(name), 48):48}{count:>6}{each:>13}{whole:>12}".rstrip() for name, count, each, whole in rows]


def _memory(report: Report) -> list[str]:
    figures = {"weights": report.weights, "buffers": report.buffers, "gradients, after backward": report.gradients}
    if report.buffers.per_rank * 100 <= report.weights.per_rank:
        del figures["buffers"]
    if report.optimizer_state:
        figures["optimizer state" + ", after a step" * report.optimizer_state_expected] = report.optimizer_state
    figures["total"] = Bytes(*map(sum, zip(*map(dataclasses.astuple, figures.values()), strict=True)))
    rows = [(name, size(figure.per_rank), size(figure.unsharded)) for name, figure in figures.items()]
    if report.fsdp:
        rows.append(("on top: most weights gathered at once", size(report.most_gathered_bytes), ""))
    rows.insert(0, ("MEMORY", "THIS RANK", "UNSHARDED"))
    left_out = "Activations" if report.optimizer_state else "Activations and optimizer state"
    return [f"{name:54}{mine:>13}{whole:>12}".rstrip() for name, mine, whole in rows] + [f"{left_out} are not counted."]


def finding_lines(report: Report) -> list[str]:
    lines = ["FINDINGS" if report.findings else "No findings."]
    for finding in report.findings:
        lines += wrapped(finding.problem, "! ") + wrapped(finding.fix, "  Fix: ")
    return lines


def wrapped(text: str, lead: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False)


def _tail(text: str, width: int) -> str:
    return text if len(text) <= width else "..." + text[3 - width :]
