"""Finds, by running the script again, the patches that it needs and the ones that make it worse."""

import functools
from collections.abc import Callable
from dataclasses import replace

import fsdp_compat
from fsdp_compat.engine import settings, this_process
from fsdp_compat.tools.verify.report import VerifyReport
from fsdp_compat.tools.verify.trial import STOCK, Judgement, Trial

_UNUSED = (fsdp_compat.State.NOT_NEEDED, fsdp_compat.State.ABSENT, fsdp_compat.State.OFF)


def of_stock(trial: Trial, stock: Judgement, switches: dict[str, str]) -> VerifyReport:
    """The report on a script that is wrong on stock libraries."""
    switches = {key: value for key, value in switches.items() if key == settings.ENABLE}
    patched = trial.judge(switches, "patched", asks_why=False)
    if patched.report.status:
        return replace(stock.report, fixed_by=[])
    return replace(
        stock.report, fixed_by=_needed(trial, patched, stock, switches), loss_change=_loss_change(stock, patched)
    )


def of_patched(trial: Trial, patched: Judgement, switches: dict[str, str]) -> VerifyReport:
    if not patched.report.status and not patched.run.patches:
        return replace(patched.report, needed=[])
    stock = trial.judge(STOCK, "stock", asks_why=False)
    if not stock.report.status and stock.run.unequal_sums - patched.run.unequal_sums:
        # The script adds up shards' parts itself, and a patch has made each of them the whole.
        patched = trial.judge(switches, "patched")
    report = replace(patched.report, loss_change=_loss_change(stock, patched))
    if report.status:
        return replace(report, harmed_by=_harmful(trial, patched, stock.report, switches))
    if stock.report.status:
        return replace(report, needed=_needed(trial, patched, stock, switches), without=stock.report.reason.rstrip(":"))
    return replace(report, needed=[])


def _harmful(trial: Trial, patched: Judgement, stock: VerifyReport, switches: dict[str, str]) -> list[str]:
    report, acted = patched.report, sorted(patched.run.patches, key=_reach, reverse=True)

    @functools.cache
    def is_right_without(*ids: str) -> bool:
        fewer = switches | {settings.DISABLE: ",".join(filter(None, (switches.get(settings.DISABLE), *ids)))}
        return bool(ids) and not trial.judge(fewer, f"without {_few(ids)}", asks_why=False).report.status

    if not stock.status:
        return _fewest_of(acted, is_right_without)
    if len(acted) < 2 or (stock.verdict, stock.step, stock.kind) == (report.verdict, report.step, report.kind):
        return []
    return next(([one] for one in acted if is_right_without(one)), [])  # it needs one patch, and suffers from another


def _needed(trial: Trial, patched: Judgement, stock: Judgement, switches: dict[str, str]) -> list[str]:
    acted, step = sorted(patched.run.patches, key=_reach), max(stock.report.step or 0, 1)
    early: list[str] = []

    @functools.cache
    def get_past(*ids: str) -> bool:
        return bool(ids) and trial.is_right_until(step, switches | {settings.ONLY: ",".join(ids)}, f"with {_few(ids)}")

    @functools.cache
    def suffice(*more: str) -> bool:
        ids = (*early, *more)
        only = switches | {settings.ONLY: ",".join(ids)}
        return bool(ids) and not trial.judge(only, f"with {_few(ids)}", asks_why=False).report.status

    # What goes wrong in the first steps is mended by a patch that has acted by then, and short runs find it.
    if stock.report.kind in ("loss", "gradient", "weight") and step < patched.run.plan.steps and trial.is_led:
        candidates = [one for one in acted if patched.run.record.merged("acted after").get(one, step) < step]
        early = found if get_past(*(found := _fewest(candidates, get_past))) else []
    return early + _fewest_of([one for one in acted if one not in early], suffice)


def _reach(patch_id: str) -> int:
    """A patch brings those that it needs, and goes off with them. So the order decides which of them gets the name."""
    return len(this_process.registry.with_needs({patch_id}))


def _few(ids: tuple[str, ...]) -> str:
    return ", ".join(ids) if len(ids) < 3 else f"{len(ids)} patches"


def _fewest_of(acted: list[str], suffice: Callable[..., bool]) -> list[str]:
    """Those that have acted are nearly always enough. The list that it returns has been tried."""
    if suffice(*(found := _fewest(acted, suffice))):
        return found
    others = [one.id for one in fsdp_compat.status() if one.state not in _UNUSED and one.id not in acted]
    return _fewest(acted + others, suffice)


def _fewest(candidates: list[str], suffice: Callable[..., bool]) -> list[str]:
    """Bisects for the last candidate that is needed, until those found are enough."""
    needed: list[str] = []
    while candidates and not suffice(*needed):
        low, high = 0, len(candidates)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if suffice(*candidates[:middle], *needed) else (middle, high)
        needed, candidates = [candidates[low], *needed], candidates[:low]
    return needed


def _loss_change(stock: Judgement, patched: Judgement) -> float | None:
    """The most by which a loss differs, as a share of stock's. None if stock has none."""
    theirs, ours = stock.run.measures, patched.run.measures
    both = [point for point in theirs.keys() & ours.keys() if point.kind == "loss"]
    pairs = [(theirs[point].numbers.sum(), ours[point].numbers.sum()) for point in both]
    return max((float(abs(after / before - 1)) for before, after in pairs if before), default=None)
