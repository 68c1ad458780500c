"""How ranks meet in the process group's store: for saves, `generate`, the guard and unused parameters.

Ranks that wait in some collective are not disturbed, and a collective's timeout does not apply. Imports no torch.
"""

import enum
import os
import time
import zlib
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import logger
from fsdp_compat.fsdp.tensors import collective_timeout, default_store

WAIT = "FSDP_COMPAT_SAVE_WAIT"
LONE_RANK_0_SECONDS = 120.0
WARN_AFTER_SECONDS = 20.0

# A meeting is one number. Its low bits count the ranks, those above add up their topics, and the top two are flags.
_RANKS, _TOPICS = 1 << 16, 1 << 30
_COMPLETE, _DIFFERENT = 1 << 62, 1 << 61

Patience = Callable[[float, int], bool]  # (seconds waited, ranks present) -> wait on?


class Meeting(enum.Enum):
    MISSED = enum.auto()  # this rank lost patience, and the others wait on
    AGREED = enum.auto()
    DIFFERED = enum.auto()  # all came, and not with one topic


class Rendezvous:
    """The meetings of one group of ranks for one purpose. The last rank to leave a meeting deletes its key.

    torchrun's store can outlive a restart, and its count of restarts differs from machine to machine. So the group's
    first rank starts an epoch in the store, and until a meeting has been held only that rank declares one complete.
    """

    def __init__(self, store: Any, place: str, size: int, leads: bool) -> None:
        self.held = 0
        self._store, self._place, self._size = store, place, size
        self._epoch = store.add(place, 1) if leads else None

    @property
    def notes(self) -> Any:
        """A store for what the ranks tell one another beside their meetings. Trust it only once one has been held."""
        import torch.distributed as dist

        return dist.PrefixStore(f"{self._place}/{self._epoch or self._store.add(self._place, 0)}/notes", self._store)

    def meet(self, patience: Patience, topic: str = "") -> Meeting:
        store, term = self._store, zlib.crc32(topic.encode()) % _TOPICS * _RANKS + 1
        began, key, is_dead = time.monotonic(), "", False
        while True:
            epoch = self._epoch or store.add(self._place, 0)
            current = f"{self._place}/{epoch}/{self.held}"
            total = store.add(current, term * (current != key))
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
            # A rank oversleeps by up to this share of its wait, and few ranks can afford to ask more often.
            time.sleep(min(0.0001 + waited * min(self._size / 200, 0.1), 0.25))
        remaining = store.add(key, -term)  # it may have been declared complete just now
        if remaining < _COMPLETE or is_dead:
            return Meeting.MISSED
        if remaining % _RANKS == 0:
            store.delete_key(key)
        self._epoch, self.held = epoch, self.held + 1
        return Meeting.DIFFERED if remaining & _DIFFERENT else Meeting.AGREED


class Headcount:
    """Counts the ranks that join ahead of a collective, to be read after it. The other ranks never touch the store."""

    def __init__(self, name: int) -> None:
        self.name = name  # the same on every rank, and another for each model and each start of the job
        self._key = self._old_key = ""

    @property
    def has_joined(self) -> bool:
        return bool(self._key)

    def join(self, number: int) -> None:
        if not self._key:
            self._key = f"fsdp_compat/headcount/{self.name}/{number}"
            default_store().add(self._key, 1)

    def close(self) -> int:
        if self._old_key:  # a rank that still had to read it would find a short count, which was the answer
            default_store().delete_key(self._old_key)
        self._key, self._old_key = "", self._key
        return default_store().add(self._old_key, 0)


_known: dict[tuple[Any, int, str], Rendezvous] = {}


def rendezvous(name: str, group: Any = None) -> Rendezvous:
    """Groups with the same members share one."""
    import torch.distributed as dist

    members = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
    store, place = default_store(), f"fsdp_compat/{name}/{zlib.crc32(repr(members).encode())}"
    if (mine := (store, dist.get_rank(), place)) not in _known:
        _known[mine] = Rendezvous(store, place, len(members), leads=dist.get_rank() == members[0])
    return _known[mine]


def wait_for_all_ranks(call: str, way_out: str, group: Any = None, *, often_alone: bool = False) -> None:
    """Return once every rank of the group is here. Otherwise withdraw, so that a later try works, and raise.

    `often_alone` marks a call that is no collective without this package, so a lone rank 0 gives up sooner.
    """
    import torch.distributed as dist

    if not has_peers(group):
        return
    (limit, lone_limit), size = limits(group), dist.get_world_size(group)
    seconds, present = 0.0, 1

    def patience(waited: float, count: int) -> bool:
        nonlocal seconds, present
        if seconds <= WARN_AFTER_SECONDS < waited:
            logger.warning("fsdp_compat: %s must be called on every rank; %d of %d are here", call, count, size)
        seconds, present = waited, count
        return waited < (lone_limit if often_alone and count == 1 and dist.get_rank(group) == 0 else limit)

    if rendezvous(call, group).meet(patience) is Meeting.MISSED:
        raise FsdpCompatError(
            f"{call} was called on {present} of {size} ranks, and the others did not join within {seconds:.0f} s. "
            f"The model is sharded, so the call did nothing. {way_out} "
            f"If the other ranks are only slow, set {WAIT} to more seconds."
        )


def has_peers(group: Any = None) -> bool:
    """False too for the fake process groups of memory estimators."""
    import torch.distributed as dist

    return dist.is_initialized() and dist.get_world_size(group) > 1 and dist.get_backend(group) != "fake"


def limits(group: Any = None) -> tuple[float, float]:
    """How long to wait: in general, and for rank 0 while it is alone. Both end before the peers' collectives do."""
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
