"""The verdict on a checkpoint or a run, as plain data and as one screen of text."""

import dataclasses
import json
import os
import textwrap
from dataclasses import dataclass, field

from fsdp_compat.tools.inspection.faults import CAUSES, Fault, Flaw

_WIDTH, _MOST_FAULTS, _MOST_TENSORS = 100, 3, 2
_VERDICTS = ("sound", "damaged", "cannot tell")  # by exit status
_WORDS = {True: "yes", False: "no", None: "cannot tell"}


@dataclass(frozen=True)
class Answer:
    answer: bool | None
    reason: str

    def __str__(self) -> str:
        return f"{_WORDS[self.answer]}: {self.reason}"


@dataclass
class InspectionReport:
    path: str
    loads: Answer
    resumes: Answer
    exports: Answer
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checkpoints: list["InspectionReport"] = field(default_factory=list)  # a run's, newest first, to one that resumes
    resume_from: str | None = None

    @property
    def status(self) -> int:
        kinds = {fault.kind for report in (self, *self.checkpoints) for fault in report.faults}
        return 1 if kinds - {Flaw.UNKNOWN} else 2 if kinds else 0

    def to_json(self) -> str:
        return json.dumps(self.as_data(), indent=2)

    def __str__(self) -> str:
        lines = _wrap(f"{_VERDICTS[self.status].upper()}: {self.path}")
        for label, answer in {"Loads": self.loads, "Resumes": self.resumes, "Exports": self.exports}.items():
            lines += _wrap(str(answer), f"{label:9}")
        faults = [(report, fault) for report in (self, *self.checkpoints) for fault in report.faults]
        faults.sort(key=lambda found: found[1].kind is Flaw.UNKNOWN)
        for report, fault in faults[:_MOST_FAULTS]:
            folder = "" if report is self else f"{os.path.relpath(report.path, self.path)}/"
            lines += ["", *report.lines_for(fault, folder)]
        more = [f"these are {_MOST_FAULTS} of {len(faults)} faults; --json lists all"] * (len(faults) > _MOST_FAULTS)
        notes = [line for note in (*more, *self.notes[:3]) for line in _wrap(note, "Note     ")]
        return "\n".join([*lines, *[""] * bool(notes), *notes])

    def lines_for(self, fault: Fault, folder: str) -> list[str]:
        lines = _wrap(f"{folder}{fault.file}: {fault.kind.value}: {fault.detail}")
        more = len(fault.tensors) - _MOST_TENSORS
        lines += _wrap("; ".join(fault.tensors[:_MOST_TENSORS]) + f"; and {more} more" * (more > 0), "  Tensors  ")
        if fault.kind is not Flaw.UNKNOWN:
            lines += _wrap(CAUSES[fault.kind], "  Cause    ")
            patches = f"{', '.join(fault.patches)} (`import fsdp_compat`)" if fault.patches else "none"
            export = "gets" if self.exports.answer else "may get" if self.exports.answer is None else "cannot get"
            lines += _wrap(f"{patches}; export {export} the model", "  Patch    ")
        return lines

    def as_data(self) -> dict[str, object]:
        faults = [
            {"kind": fault.kind.value, "file": fault.file, "detail": fault.detail, "tensors": fault.tensors}
            | {"cause": CAUSES.get(fault.kind), "patches": fault.patches, "export_recovers": self.exports.answer}
            for fault in self.faults
        ]
        return {
            **{"path": self.path, "verdict": _VERDICTS[self.status], "status": self.status},
            **{name: dataclasses.asdict(getattr(self, name)) for name in ("loads", "resumes", "exports")},
            **{"faults": faults, "notes": self.notes, "resume_from": self.resume_from},
            "checkpoints": [report.as_data() for report in self.checkpoints],
        }


def printable(text: str) -> str:
    """Names come from the files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _wrap(text: str, lead: str = "") -> list[str]:
    indent = " " * (len(lead) or 2)
    wrapper = textwrap.TextWrapper(_WIDTH, lead, indent, break_long_words=False, break_on_hyphens=False, max_lines=4)
    return wrapper.wrap(printable(text))
