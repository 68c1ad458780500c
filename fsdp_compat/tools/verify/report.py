"""The verdict, as plain data and as one screen of text."""

import dataclasses
import decimal
import json
import math
import textwrap
from dataclasses import dataclass, field

_WIDTH, _MOST_ROWS = 100, 4
_STATUS = {"same": 0, "different": 1, "crash": 1, "hang": 1, "could not tell": 2}


@dataclass(frozen=True)
class Difference:
    name: str
    remark: str
    error: float
    allowed: float


@dataclass
class VerifyReport:
    verdict: str  # a key of _STATUS
    reason: str
    step: int | None = None  # where the runs part; 0 is before the first step
    kind: str | None = None  # of the values in which they do
    differences: list[Difference] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # where each rank was, at a crash or a hang
    sharding: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    patches: dict[str, str] = field(default_factory=dict)  # those that acted, and what they did
    fixed_by: list[str] | None = None  # with --stock; empty if no patch helps
    needed: list[str] | None = None  # for a script that is right with the patches
    without: str | None = None  # what goes wrong without those
    harmed_by: list[str] | None = None  # for a script that is wrong with the patches, and right without these
    loss_change: float | None = None  # the most by which the patches move a loss, as a share of it
    not_checked: list[str] = field(default_factory=list)
    blame: str | None = None  # if it could not tell: "script", "set-up" or "verify"
    stood_in: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return _STATUS[self.verdict]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        for difference in fields["differences"]:  # JSON has no infinity
            difference["error"] = difference["error"] if math.isfinite(difference["error"]) else None
        return json.dumps(fields | {"status": self.status}, indent=2)

    def __str__(self) -> str:
        lines = _wrap(f"{self.verdict.upper()}: {self.reason}")
        lines += _few([f"{one.name} {_how(one)}" for one in self.differences])
        ranks: dict[str, list[str]] = {}
        for rank, place in enumerate(self.places):
            ranks.setdefault(place, []).append(str(rank))
        lines += _few([f"rank {', '.join(numbers)}: {place}" for place, numbers in ranks.items()])
        lines += [line for hint in self.hints for line in _wrap(hint)]
        rows = self._patch_rows() | {
            "Sharding": self.sharding[:2],
            "Compared": ["; ".join(self.compared)],
            "Unchecked": ["; ".join(self.not_checked)],
            "Stood in": ["; ".join(self.stood_in)],
            "Warning": self.warnings[:_MOST_ROWS],
        }
        table = [line for label, texts in rows.items() for text in texts for line in _wrap(text, f"{label:10}")]
        return "\n".join([*lines, *[""] * bool(table), *table])

    def _patch_rows(self) -> dict[str, list[str]]:
        rows, needed = {}, self.needed or self.fixed_by or []
        if self.fixed_by is not None:
            cure = f"{', '.join(needed)}: add `import fsdp_compat` to the script"
            rows["Fixed by"] = [cure if needed else "no patch"]
        if self.needed is not None:
            rows["Needs"] = [f"{', '.join(needed)}. On stock libraries {self.without}" if needed else "no patch"]
        if needed:
            rows["Pin"] = [f"FSDP_COMPAT_ONLY={','.join(needed)}"]
        if self.harmed_by:
            cure = f"The job is right with FSDP_COMPAT_DISABLE={','.join(self.harmed_by)}"
            rows["Harmed by"] = [f"{', '.join(self.harmed_by)}. {cure}"]
        if others := [name for name in self.patches if name not in (*needed, *(self.harmed_by or ()))]:
            rows["Acted"] = [", ".join(others) + " (these steps are right without)" * (self.needed is not None)]
        if self.loss_change is not None and (needed or others or self.harmed_by):
            moved = f"move it by up to {percent(self.loss_change)}" if self.loss_change else "do not move it"
            rows["Loss"] = [f"the patches {moved} in these steps"]
        return rows


def percent(share: float) -> str:
    rounded = decimal.Decimal(f"{100 * share:.2g}")
    return f"{rounded:f}%" if 1e-9 < share < 1e3 else f"{rounded}%"


def _how(difference: Difference) -> str:
    return (
        difference.remark or f"is off by {percent(difference.error)}; rounding explains {percent(difference.allowed)}"
    )


def _few(texts: list[str]) -> list[str]:
    shown = texts if len(texts) <= _MOST_ROWS else [*texts[: _MOST_ROWS - 1], f"and {len(texts) - _MOST_ROWS + 1} more"]
    return [line for text in shown for line in _wrap(text, "  ")]


def _wrap(text: str, lead: str = "") -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    options = {"initial_indent": lead, "subsequent_indent": " " * len(lead), "max_lines": 5}
    return textwrap.wrap(printable, _WIDTH, break_on_hyphens=False, break_long_words=len(text) > 4 * _WIDTH, **options)  # type: ignore[arg-type]
