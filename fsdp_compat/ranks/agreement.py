"""How ranks exchange objects, and so stay on one branch when something can fail on only some of them."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdp_compat.engine.errors import FsdpCompatError, error_like
from fsdp_compat.fsdp.devices import made_current, serves_host
from fsdp_compat.ranks.heartbeat import Listener, beating
from fsdp_compat.ranks.rendezvous import WAIT, Meeting, has_peers, limits, meet, patient_limit
from fsdp_compat.ranks.store import StoreLost

_SHARED = "_fsdp_compat_on_every_rank"
_TIMEOUTS_FOR_A_WRITER = 10
_TIMEOUTS_FOR_RANK_0 = 100  # its heart beats on while its disk hangs


def from_every_rank(value: Any, group: Any = None, device: Any = None) -> list[Any]:
    """Return each rank's picklable value, in the group's order. This is a collective."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size(group)
    with torch.inference_mode(False), made_current(device):
        dist.all_gather_object(values, value, group=group)
    return values


def from_first_rank(value: Any, group: Any = None, device: Any = None) -> Any:
    """Return the picklable value of the group's first rank. This is a collective."""
    import torch.distributed as dist

    group, box = group or dist.group.WORLD, [value]
    if device is not None and serves_host(group):
        device = None  # the ranks' models may be on unlike devices
    dist.broadcast_object_list(box, src=dist.get_process_group_ranks(group)[0], group=group, device=device)
    return box[0]


def merged(entries: dict[str, Any]) -> dict[str, Any]:
    """Join all ranks' entries, a lower rank's winning. This is a collective, in which only rank 0 gets each rank's."""
    import torch
    import torch.distributed as dist

    if len(set(from_every_rank(hashlib.sha1(repr(entries).encode()).digest()))) == 1:
        return entries
    reports: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    with torch.inference_mode(False), made_current():
        dist.gather_object(entries, reports or None)
        return from_first_rank({name: entry for report in reversed(reports) for name, entry in report.items()})


class _Failure(NamedTuple):
    message: str
    kind: type[BaseException]
    errno: int | None = None


def raise_together(problem: str | None, group: Any = None, kind: type[Exception] = FsdpCompatError) -> None:
    """Raise on every rank if any rank has a problem, or has come here from a failed `failing_together`."""
    _exchange(_Failure(problem, kind) if problem else None, group)


def on_any_rank(fact: bool, group: Any = None) -> bool:
    """Choose between two ways to save or load. A rank that has failed by now can answer this collective too."""
    return _exchange(None, group, topic=str(bool(fact))) is Meeting.DIFFERED or fact


@contextlib.contextmanager
def failing_together(what: str, group: Any = None) -> Iterator[None]:
    """If the block raises on any rank, raise on all of them an FsdpCompatError that is of the error's own type too.

    A rank that fails meets the others at their next exchange, which may be one inside the block. So put a
    `on_any_rank` or the like before collectives in it. If they never come, it raises its own error alone.
    """
    try:
        with beating(group):
            yield
    except Exception as error:
        if _SHARED in vars(error):
            raise
        kind = next(base for base in type(error).__mro__ if _is_everywhere(base))
        failure = _Failure(f"{what}: {type(error).__name__}: {error}", kind, getattr(error, "errno", None))
        _exchange(failure, group, error)
        raise
    else:
        _exchange(None, group)


def _exchange(failure: _Failure | None, group: Any, error: Exception | None = None, topic: str = "") -> Meeting:
    """Meet, and hold a collective only if some rank has failed, or the topics differ."""
    meeting = Meeting.AGREED
    if has_peers(group):
        topic = "failed" if failure else topic
        meeting = _meet_after_error(group, topic) if error else _meet_after_work(group, topic)
    if meeting is Meeting.MISSED or (meeting is Meeting.AGREED and not failure):
        return meeting
    failures = from_every_rank(failure, group) if has_peers(group) else [failure]
    if first := next(filter(None, failures), None):
        ranks = [str(rank) for rank, other in enumerate(failures) if other == first]
        where = "" if len(ranks) == len(failures) else f" (seen on rank {', '.join(ranks[:8])})"
        shared = error_like(type(error) if error else first.kind, first.message + where)
        vars(shared).update(vars(error) if error else {}, **{_SHARED: True})
        if isinstance(shared, OSError):
            shared.errno = (failure or first).errno
        raise shared from error
    return meeting


def is_shared(error: BaseException) -> bool:
    """Are the other ranks raising it too?"""
    return _SHARED in vars(error)


def _meet_after_error(group: Any, topic: str) -> Meeting:
    """If the meeting is missed, this rank's own error is the one to report."""
    limit = limits(group)[1]
    try:
        return meet("errors", group, lambda waited, _: waited < limit, topic)
    except StoreLost:
        return Meeting.MISSED


def _meet_after_work(group: Any, topic: str) -> Meeting:
    """Return only once all have come. A rank may write for longer than a collective would wait."""
    import torch.distributed as dist

    is_first, listener = dist.get_rank(group) == 0, Listener(group)
    for_others = max(_TIMEOUTS_FOR_A_WRITER * limits(group)[0], 60)
    limit = for_others if is_first else max(_TIMEOUTS_FOR_RANK_0 * patient_limit(group), for_others)
    is_silent = False

    def patience(waited: float, _: int) -> bool:
        nonlocal is_silent
        is_silent = not is_first and listener.has_stopped(waited)
        return waited < limit and not is_silent

    with beating(group):
        meeting = meet("errors", group, patience, topic)
    if meeting is Meeting.MISSED and is_silent:
        raise FsdpCompatError(
            f"Rank {dist.get_global_rank(group or dist.group.WORLD, 0)} has not ended its part of a save or load, and "
            f"has given no sign of life for {listener.silence:.0f} s. Look for its error, or for a kill for want of "
            f"memory. If it is only slow, set {WAIT} to more seconds."
        )
    if meeting is Meeting.MISSED:
        raise FsdpCompatError(
            f"Some rank has not ended its part of a save or load after {limit:.0f} s, and may have died. "
            f"If it is only slow, set {WAIT} to more seconds."
        )
    return meeting


def _is_everywhere(kind: type) -> bool:
    """Can other ranks unpickle this class?"""
    return getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
