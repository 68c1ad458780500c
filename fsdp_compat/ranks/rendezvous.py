"""How ranks meet in the process group's store: for saves, `generate`, the guard and unused parameters.

Ranks that wait in some collective are not disturbed, and a collective's timeout does not apply. Imports no torch.
"""

import enum
import os
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import logger
from fsdp_compat.fsdp.devices import device_for
from fsdp_compat.fsdp.tensors import collective_timeout, default_store
from fsdp_compat.ranks.store import StoreLost, count, has_store, reaching_store, store_is_a_server

WAIT = "FSDP_COMPAT_SAVE_WAIT"
LONE_RANK_0_SECONDS = 120.0
WARN_AFTER_SECONDS = 20.0
_ROLL_CALLS_IN_A_FILE = 1000  # for each call; some are made in every step
_SEEING_OUT_SECONDS = 30.0  # ranks that have come leave within a poll, unless they have died since

# A meeting is one number. Its low bits count the ranks, those above add up their topics, and the top two are flags.
_RANKS, _TOPICS = 1 << 16, 1 << 30
_COMPLETE, _DIFFERENT = 1 << 62, 1 << 61

Patience = Callable[[float, int], bool]  # (seconds waited, ranks present or 0 if unknown) -> wait on?


class Meeting(enum.Enum):
    MISSED = enum.auto()  # this rank lost patience, and the others wait on
    AGREED = enum.auto()
    DIFFERED = enum.auto()  # all came, and not with one topic


class Rendezvous:
    """Holds the meetings of one group of ranks for one purpose. The last rank to leave a meeting deletes its key.

    torchrun's store can outlive a restart, and its count of restarts differs from machine to machine. So the group's
    first rank starts an epoch in the store, and until a meeting has been held only that rank declares one complete.
    """

    def __init__(self, store: Any, place: str, size: int, leads: bool, hosts: bool) -> None:
        self.held = 0
        self._store, self._place, self._size, self._hosts = store, place, size, hosts
        self._epoch = store.add(place, 1) if leads else None

    @property
    def notes(self) -> Any:
        """The ranks tell one another more in this store. Trust it only once a meeting has been held."""
        import torch.distributed as dist

        return dist.PrefixStore(f"{self._place}/{self._epoch or count(self._store, self._place)}/notes", self._store)

    @reaching_store()
    def meet(self, patience: Patience, topic: str = "") -> Meeting:
        store, term = self._store, zlib.crc32(topic.encode()) % _TOPICS * _RANKS + 1
        began, key, is_dead = time.monotonic(), "", False
        while True:
            epoch = self._epoch or count(store, self._place)
            current = f"{self._place}/{epoch}/{self.held}"
            total = count(store, key) if current == key else store.add(current, term)
            if current != key:
                if key:
                    store.delete_key(key)  # an earlier job's
                key, is_dead = current, total >= _COMPLETE
            if self._epoch and total < _COMPLETE and total % _RANKS == self._size:
                flags = _COMPLETE + _DIFFERENT * (total != term * self._size)
                total = int(store.compare_set(key, str(total), str(total + flags)))
            waited = time.monotonic() - began
            if (total >= _COMPLETE and not is_dead) or not patience(waited, total % _RANKS):
                break
            _pause(waited, self._size)
        if self._hosts and total >= _COMPLETE:
            self._see_out(key)
        remaining = store.add(key, -term)  # it may have been declared complete just now
        if remaining < _COMPLETE or is_dead:
            return Meeting.MISSED
        if remaining % _RANKS == 0:
            store.delete_key(key)
        self._epoch, self.held = epoch, self.held + 1
        return Meeting.DIFFERED if remaining & _DIFFERENT else Meeting.AGREED

    def _see_out(self, key: str) -> None:
        """The store ends with the rank that hosts it, and this meeting may be the last thing that the script does."""
        wait_briefly(lambda: count(self._store, key) % _RANKS <= 1, _SEEING_OUT_SECONDS, self._size)


def _meet_in_collective(group: Any, patience: Patience, topic: str = "") -> Meeting:
    """Meet without the store, as under MPI. A rank cannot withdraw then, or see who else is there."""
    import torch
    import torch.distributed as dist

    began, digest = time.monotonic(), zlib.crc32(topic.encode())
    with torch.inference_mode(False):
        extremes = torch.tensor([digest, -digest], device=device_for(group or dist.group.WORLD))
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, group, async_op=True)
    while not work.is_completed():
        if not patience(waited := time.monotonic() - began, 0):
            return Meeting.MISSED
        _pause(waited, dist.get_world_size(group))
    work.wait()
    return Meeting.AGREED if extremes.tolist() == [digest, -digest] else Meeting.DIFFERED


def wait_briefly(is_over: Callable[[], bool], seconds: float, ranks: int) -> None:
    """Poll until it is over, or the time is up."""
    began = time.monotonic()
    while not is_over() and (waited := time.monotonic() - began) < seconds:
        _pause(waited, ranks)


def _pause(waited: float, ranks: int) -> None:
    """A rank oversleeps by up to a share of its wait, and few ranks can afford to ask more often."""
    time.sleep(min(0.0001 + waited * min(ranks / 200, 0.1), 0.25))


class Headcount:
    """Counts the ranks that join ahead of a collective, to be read after it. The other ranks never touch the store."""

    def __init__(self, name: int) -> None:
        self.name = name  # the same on every rank, and another for each model and each start of the job
        self._key = self._old_key = ""

    @property
    def has_joined(self) -> bool:
        return bool(self._key)

    @reaching_store()
    def join(self, number: int) -> None:
        if not self._key:
            self._key = f"fsdp_compat/headcount/{self.name}/{number}"
            default_store().add(self._key, 1)

    @reaching_store()
    def close(self) -> int:
        older, self._old_key, self._key = self._old_key, self._key, ""
        if older:  # a rank that still had to read it would find a short count, which was the answer
            default_store().delete_key(older)
        return count(default_store(), self._old_key)


# By the default group. A store that outlived it would keep its port, and hand the next group the old addresses.
_known: "weakref.WeakKeyDictionary[Any, dict[str, Rendezvous]]" = weakref.WeakKeyDictionary()


@reaching_store()
def rendezvous(name: str, group: Any = None) -> Rendezvous:
    """Groups with the same members share one."""
    import torch.distributed as dist

    members = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
    place, known = f"fsdp_compat/{name}/{zlib.crc32(repr(members).encode())}", _known.setdefault(dist.group.WORLD, {})
    if place not in known:
        leads, hosts = dist.get_rank() == members[0], dist.get_rank() == 0 and store_is_a_server()
        known[place] = Rendezvous(default_store(), place, len(members), leads, hosts)
    return known[place]


def meet(name: str, group: Any, patience: Patience, topic: str = "") -> Meeting:
    """Hold the group's next meeting of this name."""
    if not has_store():
        return _meet_in_collective(group, patience, topic)
    return rendezvous(name, group).meet(patience, topic)


def wait_for_all_ranks(call: str, way_out: str, group: Any = None, *, often_alone: bool = False) -> None:
    """Return once every rank of the group is here. Otherwise withdraw, so that a later try works, and raise.

    `often_alone` marks a call that is no collective without this package, so a lone rank 0 gives up sooner.
    """
    import torch.distributed as dist

    if not has_peers(group):
        return
    (limit, lone_limit), size = limits(group), dist.get_world_size(group)
    seconds, present = 0.0, 1

    def patience(waited: float, here: int) -> bool:
        nonlocal seconds, present
        if seconds <= WARN_AFTER_SECONDS < waited:
            logger.warning(
                "fsdp_compat: %s must be called on every rank; %s of %d are here", call, here or "some", size
            )
        seconds, present = waited, here
        return waited < (lone_limit if often_alone and here == 1 and dist.get_rank(group) == 0 else limit)

    if _roll_call(call, group, patience) is Meeting.MISSED:
        raise FsdpCompatError(
            f"{call} was called on {present or 'some'} of {size} ranks, and the others did not join within "
            f"{seconds:.0f} s. The model is sharded, so the call did nothing. {way_out} "
            f"If the other ranks are only slow, set {WAIT} to more seconds."
        )


def _roll_call(call: str, group: Any, patience: Patience) -> Meeting:
    import torch.distributed as dist

    try:
        if has_store() and (store_is_a_server() or rendezvous(call, group).held < _ROLL_CALLS_IN_A_FILE):
            return rendezvous(call, group).meet(patience)
    except StoreLost:
        if 0 in dist.get_process_group_ranks(group or dist.group.WORLD):
            raise
        return Meeting.AGREED  # rank 0 is no member and may finish first. All go on, as they do after any roll call
    return _meet_in_collective(group, patience)


def has_peers(group: Any = None) -> bool:
    """The fake process groups of memory estimators have none."""
    import torch.distributed as dist

    return dist.is_initialized() and dist.get_world_size(group) > 1 and dist.get_backend(group) != "fake"


def patient_limit(group: Any = None) -> float:
    """Tell how long stock's collective would wait, or longer if the user says so."""
    import torch.distributed as dist

    return max(limits(group)[0], collective_timeout(group or dist.group.WORLD))


def limits(group: Any = None) -> tuple[float, float]:
    """Tell how long to wait: in general, and for a lone rank 0. Both end before the peers' collectives do."""
    import torch.distributed as dist

    group = group or dist.group.WORLD
    if text := os.environ.get(WAIT, "").strip():
        try:
            if float(text) > 0:
                return float(text), float(text)
        except ValueError:
            pass
        raise FsdpCompatError(f"{WAIT} must be a positive number of seconds, not {text!r}")
    timeout = collective_timeout(group)
    return 0.8 * timeout, min(timeout / 2, LONE_RANK_0_SECONDS)
