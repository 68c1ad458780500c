"""Tells a slow first rank from a lost one. It may write for longer than any collective would wait."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fsdp_compat.fsdp.tensors import default_store
from fsdp_compat.ranks.rendezvous import has_peers, patient_limit
from fsdp_compat.ranks.store import count, has_store

_SILENT_TIMEOUTS = 2  # a write that holds the GIL holds the heartbeat up too
_BEATS_IN_A_TIMEOUT = 4


@contextlib.contextmanager
def beating(group: Any = None) -> Iterator[None]:
    """On the group's first rank, count up a key while the block runs. A short block never touches the store."""
    import torch.distributed as dist

    if not has_peers(group) or dist.get_rank(group) != 0 or not has_store():
        yield
        return
    store, key, interval, ended = default_store(), _key(group), _interval(group), threading.Event()

    def beat() -> None:
        with contextlib.suppress(RuntimeError):  # the next meeting reports a lost store
            while not ended.wait(interval):
                store.add(key, 1)

    thread = threading.Thread(target=beat, name="fsdp_compat heartbeat", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread for a save in an atexit handler
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()


class Listener:
    """Listens to the first rank during one wait of another."""

    def __init__(self, group: Any) -> None:
        self._key, self._interval = _key(group), _interval(group)
        self.silence = _SILENT_TIMEOUTS * _BEATS_IN_A_TIMEOUT * self._interval
        self._beats, self._asked, self._heard = 0, 0.0, 0.0

    def has_stopped(self, waited: float) -> bool:
        if waited - self._asked >= self._interval and has_store():
            beats, self._asked = count(default_store(), self._key), waited
            if beats != self._beats:
                self._beats, self._heard = beats, waited
        return self._asked - self._heard >= self.silence


def _interval(group: Any) -> float:
    return min(patient_limit(group) / _BEATS_IN_A_TIMEOUT, threading.TIMEOUT_MAX)


def _key(group: Any) -> str:
    import torch.distributed as dist

    return f"fsdp_compat/heartbeat/{dist.get_global_rank(group or dist.group.WORLD, 0)}"
