"""How a group of ranks compares notes: through the process group's key-value store, never through a collective.

A collective is what hangs when ranks disagree, and it cannot tell who is missing. The store can, on any back end.
"""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from fsdp_compat.engine.errors import GuardError
from fsdp_compat.engine.messages import logger
from fsdp_compat.ranks.rendezvous import Meeting, Rendezvous
from fsdp_compat.ranks.store import count, read
from fsdp_compat.tools.guard.errors import TIMEOUT_VARIABLE, name_ranks
from fsdp_compat.tools.guard.names import located
from fsdp_compat.tools.guard.step import Step

WARN_AFTER_SECONDS = 10.0
_SIGN_IN_AFTER_SECONDS = 0.1
_FAREWELL_SECONDS = 3.0


class Channel:
    """The meetings of one group of ranks. Each member calls `meet` the same number of times."""

    def __init__(self, rendezvous: Rendezvous, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self.ranks, self.rank, self.thread = tuple(ranks), rank, threading.get_ident()
        self._rendezvous, self._timeout = rendezvous, timeout
        self._previous: Step | None = None
        self._failure: str | None = None
        self._left = False
        self._signed = ""

    def meet(self, step: Step) -> dict[int, Step]:
        """Wait for every rank. Return nothing if all are at `step`, and otherwise each rank's step."""
        if self._failure:
            raise GuardError(self._failure)
        try:
            steps = {} if self._all_take(step) else self._exchange(step)
        except GuardError:
            raise
        except RuntimeError as error:
            self._failure = (
                f"rank {self.rank} {located(step.doing)}, but the store that links the ranks is gone: "
                "rank 0, or the launcher on its node, has exited. Look for its error, or for a loop that it left early."
            )
            raise GuardError(self._failure) from error
        self._previous = step
        return steps

    def fail(self, message: str, listeners: int | None = None) -> NoReturn:
        """Raise `message`, which `listeners` ranks (all by default) are about to raise too."""
        self._failure = message
        try:
            told = self._store.add("told", 1)
            # The store may live in rank 0, whose exit would leave the others with a lost connection and no reason.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while self.rank == 0 and told < (listeners or len(self.ranks)) and time.monotonic() < deadline:
                time.sleep(0.02)
                told = count(self._store, "told")
        except RuntimeError as error:
            raise GuardError(message) from error
        raise GuardError(message)

    def leave(self, how: str) -> None:
        if not self._left and not self._failure:
            self._left = True
            with contextlib.suppress(RuntimeError):  # the store has gone first
                self._store.set("left", f"rank {self.rank} has {how}")

    def _all_take(self, step: Step) -> bool:
        signed_in = warned = False
        gone, waiting = "", list[int]()

        def patience(waited: float, present: int) -> bool:
            nonlocal signed_in, warned, gone, waiting
            if waited <= min(_SIGN_IN_AFTER_SECONDS, self._timeout / 4):
                return True
            # The first meeting's notes may move to a new epoch.
            if not signed_in or (not self._previous and self.rank not in self._waiting()):
                if self._signed not in ("", self._list):
                    self._store.delete_key(self._signed)
                self._signed = self._list
                self._store.append(self._list, f"{self.rank} ")
                signed_in = True
            if self._previous and self._note("verdict"):
                return False
            if (gone or waited > self._timeout) and len(waiting := self._waiting()) < len(self.ranks):
                return False
            if waited > WARN_AFTER_SECONDS and not warned:
                self._warn(step)
                warned = True
            # The meeting is read once more, in case that rank came to it before it left.
            gone = self._note("left") if self._previous else ""
            return True

        meeting = self._rendezvous.meet(patience, repr((step.key, step.facts)))
        if meeting is Meeting.MISSED:  # this rank has withdrawn, so a late one will wait, and find the verdict
            self._give_up(step, gone, waiting)
        return meeting is Meeting.AGREED

    @property
    def _store(self) -> Any:
        return self._rendezvous.notes

    def _note(self, key: str) -> str:
        return read(self._store, key)

    def _exchange(self, step: Step) -> dict[int, Step]:
        place = f"step/{self._rendezvous.held}"
        store = self._store
        store.append(place, json.dumps([self.rank, step._replace(doing=located(step.doing))]) + "\n")
        if store.add(f"{place}/count", 1) == len(self.ranks):
            store.set(f"{place}/all", "1")
        store.get(f"{place}/all")
        return {rank: Step(*told) for rank, told in sorted(map(json.loads, store.get(place).splitlines()))}

    @property
    def _list(self) -> str:
        """One key for all who wait at this meeting, so that reading them is one call."""
        return f"waiting/{self._rendezvous.held}"

    def _waiting(self) -> list[int]:
        return sorted(set(map(int, self._note(self._list).split())))

    def _lateness(self, step: Step, waiting: list[int], seconds: float) -> str:
        missing = [rank for rank in self.ranks if rank not in waiting]
        verb = "has" if len(missing) == 1 else "have"
        late = f"{name_ranks(missing)} {verb} not arrived after {seconds:g} s"
        return f"{late}, while rank {self.rank} {located(step.doing)}."

    def _warn(self, step: Step) -> None:
        waiting = self._waiting()
        if waiting[0] == self.rank and len(waiting) < len(self.ranks):
            lateness = self._lateness(step, waiting, WARN_AFTER_SECONDS)
            logger.warning("fsdp_compat guard: %s Waiting up to %g s.", lateness, self._timeout)

    def _give_up(self, step: Step, gone: str, waiting: list[int]) -> NoReturn:
        """The first rank's verdict stands for all."""
        if self._previous:
            context = f"The ranks last met where each {self._previous.doing}."
        else:
            context = "The ranks have never met: is FSDP_COMPAT_GUARD=1 set on every one?"
        if gone:
            problem = f"{gone}, while rank {self.rank} {located(step.doing)}."
            advice = "Unless it printed an error of its own, it ran out of batches or skipped a call."
        else:
            problem = self._lateness(step, waiting, self._timeout)
            advice = (
                "A late rank is stuck in its own code or its data loader, or has died. "
                f"If it is only slow (loading, saving), raise {TIMEOUT_VARIABLE}."
            )
        message = f"{problem}\n{context}\n{advice}"
        mine = json.dumps([message, len(waiting)])
        self.fail(*json.loads(self._store.compare_set("verdict", "", mine) if self._previous else mine))
