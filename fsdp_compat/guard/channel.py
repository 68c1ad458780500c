"""How a group of ranks compares notes: through the process group's key-value store, never through a collective.

A collective is what hangs when ranks disagree, and it cannot tell who is missing. The store can, on any back end.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from fsdp_compat.guard.errors import TIMEOUT_VARIABLE, GuardError, name_ranks
from fsdp_compat.guard.names import located
from fsdp_compat.guard.step import Step
from fsdp_compat.problems import logger

WARN_AFTER_SECONDS = 10.0
_SIGN_IN_AFTER_SECONDS = 0.1
_LONGEST_NAP_SECONDS = 0.02
_FAREWELL_SECONDS = 3.0
_ROLL_CALL_SECONDS = 1.0

# Each rank keeps one term in a shared sum, so one atomic `add` both announces a step and reads everyone else's.
# The low bits count who has arrived, the bits above them add up digests of the steps, and the top bit says "stop".
_ARRIVAL_BITS = 16
_DIGEST_BITS = 30
_STOPPED = 1 << 62


class Channel:
    """The meetings of one group of ranks. Each member calls `meet` the same number of times."""

    def __init__(self, store: Any, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self.ranks = tuple(ranks)
        self.rank = rank
        self.thread = threading.get_ident()
        self._store = store
        self._left = False
        self._timeout = timeout
        self._turn = 0
        # Two sums take turns: a rank can be one meeting ahead of the slowest reader, never two.
        self._terms = [0, 0]
        self._previous: Step | None = None
        self._failure: str | None = None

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
        self._turn += 1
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
                time.sleep(_LONGEST_NAP_SECONDS)
                told = self._store.add("told", 0)
        except RuntimeError as error:
            raise GuardError(message) from error
        raise GuardError(message)

    def leave(self, how: str) -> None:
        if not self._left and not self._failure:
            self._left = True
            with contextlib.suppress(RuntimeError):  # the store has gone first
                self._store.set("left", f"rank {self.rank} has {how}")

    def _all_take(self, step: Step) -> bool:
        side, flag = self._turn % 2, 1 - self._turn // 2 % 2
        term = _digest(step) << _ARRIVAL_BITS | flag
        total: int = self._store.add(f"sum{side}", term - self._terms[side])
        self._terms[side] = term

        start, signed_in, warned, roll_call = time.monotonic(), False, False, _ROLL_CALL_SECONDS
        gone = b""
        while total & _STOPPED or total % (1 << _ARRIVAL_BITS) != flag * len(self.ranks):
            waited = time.monotonic() - start
            if total & _STOPPED:
                self._raise_verdict(self._store.get("verdict"))
            elif not signed_in and waited > min(_SIGN_IN_AFTER_SECONDS, self._timeout / 4):
                self._store.set(f"waiting/{self.rank}", str(self._turn))
                signed_in = True
            elif gone or waited > self._timeout:
                self._give_up(step, side, gone.decode())
            elif waited > roll_call:  # the sum is read once more, in case that rank came here before it left
                gone, roll_call = self._store.compare_set("left", "", ""), waited + _ROLL_CALL_SECONDS
            elif waited > WARN_AFTER_SECONDS and not warned:
                self._warn(step)
                warned = True
            time.sleep(min(waited / 10, _LONGEST_NAP_SECONDS))
            total = self._store.add(f"sum{side}", 0)
        return total == term * len(self.ranks)

    def _exchange(self, step: Step) -> dict[int, Step]:
        self._store.set(f"step/{self._turn}/{self.rank}", json.dumps(step._replace(doing=located(step.doing))))
        return {rank: Step(*json.loads(self._store.get(f"step/{self._turn}/{rank}"))) for rank in self.ranks}

    def _waiting(self) -> list[int]:
        # `get` would block on a key that was never set, and old torch has no `check`.
        turn = str(self._turn).encode()
        return [rank for rank in self.ranks if self._store.compare_set(f"waiting/{rank}", "", "never") == turn]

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

    def _give_up(self, step: Step, side: int, gone: str) -> None:
        waiting = self._waiting()
        if len(waiting) == len(self.ranks):
            return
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
        mine = json.dumps([message, len(waiting), self.rank]).encode()
        verdict = self._store.compare_set("verdict", "", mine)
        if verdict == mine:
            self._store.add(f"sum{side}", _STOPPED)
        self._raise_verdict(verdict)

    def _raise_verdict(self, verdict: bytes) -> NoReturn:
        message, listeners, _ = json.loads(verdict)
        self.fail(message, listeners)


def _digest(step: Step) -> int:
    text = repr((step.key, step.facts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest(), "big") % (1 << _DIGEST_BITS)
