"""A measured ratio and its target, and the jobs that give it."""

import statistics
import sys
from dataclasses import dataclass
from typing import Any

from fsdp_compat.rig.launcher import Job, Launcher

SIDES = {"stock": {"FSDP_COMPAT_DISABLE": "all"}, "patched": {}}


@dataclass(frozen=True)
class Figure:
    what: str
    ratio: float
    at_most: float | None
    detail: str

    @property
    def missed(self) -> bool:
        return self.at_most is not None and round(self.ratio, 3) > self.at_most

    def __str__(self) -> str:
        target = f" (at most {self.at_most}{': MISSED' * self.missed})" if self.at_most else ""
        return f"{self.what}: {self.ratio:.3f}{target}\n    {self.detail}"


def from_pairs(what: str, stock: list[float], patched: list[float], at_most: float | None) -> Figure:
    """The median of the ratios of neighbouring timings, which a drifting machine affects alike."""
    ratios = sorted(after / before for before, after in zip(stock, patched, strict=True))
    reach = min(round(len(ratios) ** 0.5), (len(ratios) - 1) // 2)  # in sorted ratios, spans the median's 95% interval
    low, high = ratios[(len(ratios) - 1) // 2 - reach], ratios[len(ratios) // 2 + reach]
    times = f"stock {statistics.median(stock) * 1000:.1f} ms, patched {statistics.median(patched) * 1000:.1f} ms"
    detail = f"{times}; {len(ratios)} pairs, 95% interval {low:.3f} to {high:.3f}"
    return Figure(what, statistics.median(ratios), at_most, detail)


def result_of(launcher: Launcher, function: Any, *args: Any, **options: Any) -> Any:
    """Rank 0's result."""
    outcome = launcher.run(Job(function, args, timeout=3600, collective_timeout=600, **options))
    if not outcome.right:
        sys.exit(f"{outcome.log}\n{outcome}")
    return outcome.values[0]
