"""Finds the first place where two runs are further apart than rounding explains."""

import collections
import itertools
import math
import statistics
from dataclasses import dataclass

import numpy as np

from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.tools.verify.records import KINDS, Measures, Point
from fsdp_compat.tools.verify.saved_files import OPTIMIZER
from fsdp_compat.tools.verify.sketches import NOT_FINITE, Sketch, size

MISSING = "is missing"
STALLED = "never changes, since 16 bits round each of its updates away"
MARGIN = 6  # times what the perturbation did
_OUTLIERS = 3  # Adam takes a whole step by the sign of a gradient, and near zero rounding decides that sign
_STALLED_STEPS = 3  # one update may be too small by chance
_HINTS = ("backward", "buffer")  # they explain a difference, and are none themselves
_WEIGHTS = ("weight", "edited")
_MUST_BE_THERE = ("gradient", "weight", "loss", "saved")


@dataclass(frozen=True)
class Gap:
    point: Point
    error: float  # both are shares of the value's size, or for a weight of how far it has moved
    allowed: float
    remark: str = ""

    @property
    def is_fault(self) -> bool:
        return not self.error <= self.allowed


def gaps(got: Measures, want: Measures, perturbed: list[Measures], rounding: float, since: int = 0) -> list[Gap]:
    """One for each value of `want`, in order of time. Weights are judged by their movement after the step `since`."""
    scales = {point: _scale(point, want, since) for point in want}
    noise: dict[Point, float] = {}
    for point, sketch in ((point, run[point]) for run in perturbed for point in want.keys() & run.keys()):
        if math.isfinite(distance := _distance(sketch, want[point])):
            noise[point] = max(distance, noise.get(point, 0))
    usual = _usual_noise(noise, scales)
    found = []
    for point in sorted(want, key=lambda point: (point.step, KINDS.index(point.kind))):
        wanted, scale = want[point], scales[point]
        ours = got.get(point) or _equivalent(point, got, want)
        if ours is None and point.kind not in _MUST_BE_THERE:
            continue
        is_computed = point.kind not in ("saved", "buffer") and (point.kind != "weight" or point.step > 0)
        is_computed |= point.step == OPTIMIZER
        share = max(usual.get(_pool(point), 0), rounding * is_computed)
        allowed = MARGIN * max(noise.get(point, 0), share * scale)
        allowed += 2 * max(wanted.spacing, (ours or wanted).spacing) * size(wanted.numbers)
        if ours is None:
            error, remark = size(wanted.numbers), MISSING
        elif ours.shape != wanted.shape and ours.numbers.size + wanted.numbers.size > 4:
            error, remark = math.inf, f"has the shape {list(ours.shape)}, not {list(wanted.shape)}"
        else:
            error = _distance(ours, wanted, spares_outliers=point.kind in (*_WEIGHTS, "saved") and point.step > 0)
            remark = _remark(ours, wanted, allowed, is_weight=point.kind in _WEIGHTS)
        unit = scale or size(wanted.numbers) or 1
        if error <= allowed and _has_stalled(point, got, want):
            error, allowed, remark = unit, 0, STALLED
        found.append(Gap(point, error / unit, allowed / unit, remark))
    return found


def first_faults(found: list[Gap]) -> list[Gap]:
    """Those of the earliest step and kind, the worst first."""
    faults = [gap for gap in found if gap.is_fault and gap.point.kind not in _HINTS]
    first = [gap for gap in faults if gap.point[:2] == faults[0].point[:2]]
    return sorted(first, key=lambda gap: -float(f"{gap.error:.1e}") if gap.point.kind != "scores" else 0)


def precision(found: list[Gap]) -> float:
    """How far the usual gradient may be off, in the first step that has any that is not zero."""
    gradients = [gap for gap in found if gap.point.kind == "gradient" and gap.allowed]
    return statistics.median([gap.allowed for gap in gradients if gap.point.step == gradients[0].point.step] or [0])


def _distance(one: Sketch, other: Sketch, spares_outliers: bool = False) -> float:
    if one.numbers.shape != other.numbers.shape:
        return math.inf
    differences = np.sort(abs(one.numbers - other.numbers))
    count = differences.shape[-1]
    is_spared = spares_outliers and size(differences) < NOT_FINITE / 2
    return size(differences[:, : count - is_spared * min(_OUTLIERS, count // 8)])


def _scale(point: Point, want: Measures, since: int) -> float:
    before = want.get(Point(since, "weight", point.name)) if point.kind in _WEIGHTS and point.step > since else None
    is_comparable = before is not None and before.shape == want[point].shape
    return _distance(want[point], before) if before and is_comparable else size(want[point].numbers)


def _has_stalled(point: Point, got: Measures, want: Measures) -> bool:
    """Is it held in fewer bits than unsharded, and has it lost every update? However small, those add up."""
    if point.kind != "weight" or point.step < _STALLED_STEPS:
        return False
    history = [point._replace(step=step) for step in range(1, point.step + 1)]
    if not all(at in got and at in want for at in history):
        return False
    pairs = list(itertools.pairwise(history))
    moves = all(_distance(want[before], want[after]) for before, after in pairs)
    stays = not any(_distance(got[before], got[after]) for before, after in pairs)
    return got[point].spacing > want[point].spacing and moves and stays


def _pool(point: Point) -> tuple[int, str]:
    return 0 if point.kind == "loss" else point.step, point.kind


def _usual_noise(noise: dict[Point, float], scales: dict[Point, float]) -> dict[tuple[int, str], float]:
    """The perturbation may miss a small tensor by chance, so each is also allowed what it did to the others."""
    shares = collections.defaultdict(list)
    for point, distance in noise.items():
        if scales[point] and distance:
            shares[_pool(point)].append(distance / scales[point])
    return {pool: (max if pool[1] == "loss" else statistics.median)(values) for pool, values in shares.items()}


def _equivalent(point: Point, got: Measures, want: Measures) -> Sketch | None:
    """A file is no worse for lacking a wrapper's prefix or one of two tied weights, or for naming its moments."""
    if point.kind != "saved":
        return None
    file, _, key = point.name.partition(": ")
    if point.step == OPTIMIZER:  # FSDP goes by names where one process goes by numbers
        moment = f".{key.rpartition('.')[2]}"
        alike = [one for at, one in got.items() if at.name.startswith(f"{file}: ") and at.name.endswith(moment)]
        return min(alike, key=lambda one: _distance(one, want[point]), default=None)
    twins = (other for other in want if other.name.startswith(f"{file}: ") and not _distance(want[other], want[point]))
    tied = twins if len(want[point].shape) > 1 else ()
    return next((got[one] for one in (point._replace(name=f"{file}: {plain_name(key)}"), *tied) if one in got), None)


def _remark(ours: Sketch, wanted: Sketch, allowed: float, is_weight: bool) -> str:
    first, last = ours.numbers
    if first.shape != wanted.numbers[0].shape:
        return "is on the meta device"
    if size(first) > 1e25:
        return "is not finite, or on the meta device"
    if size(first - last) > allowed and not size(wanted.numbers[0] - wanted.numbers[1]):
        return "differs between ranks"
    if first.size == 1:
        return f"is {first.item():.6g}, not {wanted.numbers[0].item():.6g}"
    factor = float((ours.numbers * wanted.numbers).sum()) / (size(wanted.numbers) ** 2 or 1)
    is_scaled = size(ours.numbers - factor * wanted.numbers) <= min(allowed, 0.1 * _distance(ours, wanted))
    return f"is {factor:.3g} times the right value" if is_scaled and not is_weight else ""
