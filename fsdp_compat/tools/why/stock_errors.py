"""Turns the errors in which the scenarios end without their patches into clues. `tests.matrix.errors` records them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdp_compat.tools.why.clue import Clue

PATH = Path(__file__).with_suffix(".json")

# Words that name FSDP's things, or with which a kernel refuses a shard.
_TELLING = re.compile(
    r"FSDP|fully_shard|DTensor|device_mesh|transformer layer class"
    r"|must be 2-D|must be a matrix|, vec \(|storage of size 0|data is not allocated|invalid python storage"
)
_FSDP_CODE = re.compile(r"fsdp|distributed/checkpoint")
_EDIT = re.compile(r"\w+: aten\.\w+_\.")  # any code may edit a weight, so only the traceback tells whose it was
_TYPE = re.compile(r'^[\w.]+: (\w+: )?"?')  # people leave it out, and some releases leave out the operator after it
_OPERATOR = re.compile(r"aten\.\w+\.\w+(?=:? got mixed)")
_DETAILS = re.compile(r"\.(?: |$|You )|,? but (?:got|found)|, need to|:? \w+\($|\BFound |: func=| \(or | whereas ")
# What differs from job to job, and the pattern that stands for it. The first that fits is taken.
_VARYING = {
    r", whose .* occurred": ".*",
    r"'\w+\(.*\)'": "'.*'",
    r"Size\(\[\d+\]\)": r"Size\(\[\d+\]\)",
    r"Size\(\[[\d, ]+\]\)": r"Size\(\[\d+, [\d, ]+\]\)",
    r"\[[\d, ]+\]": r"\[[\d, ]*\]",
    r"\d+x\d+": r"\d+x\d+",
    r"(?<=')(/[\w-]+)+(?=/)|\b(\w+\.)+(weight|bias)\b|(?<=initialized for )\S+|(?<=class )[A-Z]\w+": r"\S+",
    r"c10::\w+|(?<=Strategy\.)\w+": r"\S+",
    r"(?<=OptimState)\d": r"\d",
    r"(?<!dimension )\b(?!0\)|0$)\d+(\.\d+)?\b(?!-D)": r"[\d.]+",  # an axis, or a size of 0, is part of the fault
    r":? got mixed": ":? got mixed",
}
_PIECES = re.compile("|".join(f"(?P<_{number}>{varying})" for number, varying in enumerate(_VARYING)) + "|.")


@dataclass(frozen=True)
class StockError:
    patch_id: str
    message: str
    frames: list[str]  # as PATH:FUNCTION: the library's call that the job made, and the innermost two
    is_raised: bool  # by a `raise` in the innermost frame, and not by a kernel or by Python itself

    def clues(self) -> Iterator[Clue]:
        """The error under its traceback and, unless other jobs print it too, the error alone."""
        opening = _DETAILS.split(self.message)[0]
        yield Clue(_pattern(opening), needs_fsdp=True, frames=tuple(map(_frame_pattern, self.frames)))
        if self._is_told_by(opening):
            words = _TYPE.sub("", opening)
            is_in_model = all(frame.endswith(":forward") for frame in self.frames[-2:-1])
            if is_in_model and (operator := _OPERATOR.match(words)):  # another model meets the shard in another one
                yield Clue(r"aten\.[a-z]\w*[a-z]\.\w+" + _pattern(words[operator.end() :]))
            else:
                yield Clue(_pattern(words))

    def is_quoted_by(self, paste: str) -> bool:
        """People often give only a part of a long message."""
        words = paste.replace("`", "").split()
        return len(words) >= 4 and " ".join(words) in self.message.replace("`", "") and self._is_told_by(paste)

    def _is_told_by(self, words: str) -> bool:
        is_fsdps_own = self.is_raised and any(map(_FSDP_CODE.search, self.frames[-1:]))
        return bool(is_fsdps_own or (_TELLING.search(words) and not _EDIT.match(self.message)))


def load() -> dict[str, dict[str, dict[str, Any]]]:
    """Patch id -> case -> the stack on which it ran and, if a library's error ended it, that error."""
    return json.loads(PATH.read_text(encoding="utf-8"))


def recorded() -> list[StockError]:
    runs = [(patch_id, run) for patch_id, cases in load().items() for run in cases.values() if "error" in run]
    return [StockError(patch_id, run["error"], run["frames"], run["is_raised"]) for patch_id, run in runs]


def _pattern(text: str) -> str:
    general = list(_VARYING.values())
    pattern = _PIECES.sub(lambda m: general[int(m.lastgroup[1:])] if m.lastgroup else re.escape(m[0]), text)
    return pattern.removeprefix(r"\S+")


def _frame_pattern(frame: str) -> str:
    file, _, function = frame.rpartition("/")[2].partition(":")
    name = r"modeling_\w+\.py" if "transformers/models/" in frame else re.escape(file)
    return rf'{name}", line \d+, in {re.escape(function)}\b'
