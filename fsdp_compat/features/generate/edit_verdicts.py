"""Tells the ranks that saw a write to FSDP1's shards whether the weights must be gathered again.

A script may pass over a weight of which its rank holds nothing, so only a written weight's holders are sure to come.
They report to the store, and any rank that saw the write reads their verdict. If it is to gather, all ranks must meet.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.ranks.rendezvous import WAIT, Rendezvous, limits, rendezvous, wait_briefly, wait_for_all_ranks
from fsdp_compat.ranks.store import StoreLost, count, reaching_store, store_is_a_server

_CALL = "A forward pass after an edit of the weights"
_WAY_OUT = "Make the edit on every rank, also on one whose part of the weight is empty, and run the next pass on all."
_GATHER = 1 << 40  # a key counts the holders' reports in its low bits, and their wishes to gather above
_edits: "weakref.WeakKeyDictionary[Rendezvous, collections.Counter[range]]" = weakref.WeakKeyDictionary()


def prepare(group: Any) -> None:
    """Call it ahead of the first gather, by whose end all ranks can tell this job's keys from an earlier start's."""
    if store_is_a_server():
        with contextlib.suppress(StoreLost):
            rendezvous(_CALL, group)


def meet_to_gather(group: Any, holders: set[range], has_changed: Callable[[], bool]) -> bool:
    """Return True once all ranks have met, or False if no value has changed.

    `holders` has the ranks that hold each weight that was written. It is empty where every rank holds a part.
    """
    if not holders or not store_is_a_server():
        wait_for_all_ranks(_CALL, _WAY_OUT, group)
        return True
    widest = range(min(ranks.start for ranks in holders), max(ranks.stop for ranks in holders))
    # Where the holders of several weights only overlap, none of them hears from all the others.
    gathers = widest not in holders or len(widest) == group.size() or has_changed()
    try:
        with reaching_store():
            return _report(group, holders, widest, gathers)
    except StoreLost:
        if gathers:
            raise
        return False  # rank 0 has ended, so it waits for no gather


def _report(group: Any, holders: set[range], widest: range, gathers: bool) -> bool:
    meetings = rendezvous(_CALL, group)
    notes, edits = meetings.notes, _edits.setdefault(meetings, collections.Counter())
    edits.update(holders)
    for ranks in sorted(holders, key=len):  # the report that lets the others go on comes last
        if group.rank() in ranks:
            notes.add(f"{meetings.held}/{ranks}", 1 + _GATHER * gathers)
    if not gathers and not _hear(group, notes, f"{meetings.held}/{widest}", edits[widest] * len(widest)):
        return False
    keys = [f"{meetings.held}/{ranks}" for ranks in edits if ranks.start == group.rank()]
    wait_for_all_ranks(_CALL, _WAY_OUT, group)
    for key in keys:
        notes.delete_key(key)
    edits.clear()
    return True


def _hear(group: Any, notes: Any, key: str, expected: int) -> bool:
    """Does a holder wish to gather? One that has reported a later edit has gone on from this one without that."""
    limit = limits(group)[0]
    wait_briefly(lambda: count(notes, key) % _GATHER >= expected, limit, group.size())
    wishes, reports = divmod(count(notes, key), _GATHER)
    if reports < expected:
        raise FsdpCompatError(
            f"{_CALL} waited {limit:.0f} s for a rank that holds a part of them. {_WAY_OUT} "
            f"If the other ranks are only slow, set {WAIT} to more seconds."
        )
    return reports == expected and wishes > 0
