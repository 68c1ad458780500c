"""Checks that every rank has made a call, before a collective that would otherwise wait for ever.

It goes through the process group's store, so ranks that are waiting in some other collective are not disturbed.
"""

import collections
import os
import time
from typing import Any

import torch.distributed as dist

from fsdp_compat.problems import FsdpCompatError, logger

WAIT = "FSDP_COMPAT_SAVE_WAIT"
LONE_RANK_0_SECONDS = 120.0
WARN_AFTER_SECONDS = 20.0
_completed: collections.Counter[tuple[Any, str]] = collections.Counter()


def roll_call(call: str, way_out: str, group: Any = None, *, often_alone: bool = False) -> None:
    """Return once every rank of the group is here. Otherwise withdraw, so that a later try works, and raise.

    `often_alone` marks a call that is no collective without this package, so a lone rank 0 gives up sooner.
    """
    if not dist.is_initialized() or (size := dist.get_world_size(group)) == 1:
        return
    store = dist.distributed_c10d._get_default_store()
    group = group or dist.group.WORLD
    meeting = f"fsdp_compat/{call}/{dist.get_global_rank(group, 0)}-{dist.get_global_rank(group, size - 1)}/{size}"
    key = f"{meeting}/{_completed[store, meeting]}"
    limit, lone_limit = _limits(group)
    began, warned = time.monotonic(), False
    count = store.add(key, 1)
    while count < size:
        waited = time.monotonic() - began
        lone = often_alone and count == 1 and dist.get_rank(group) == 0
        # The swap fails, and the wait goes on, if another rank has just arrived.
        if waited > (lone_limit if lone else limit) and _withdraw(store, key, count):
            raise FsdpCompatError(
                f"{call} was called on {count} of {size} ranks, and the others did not join within {waited:.0f} s. "
                f"The model is sharded, so the call did nothing. {way_out} "
                f"If the other ranks are only slow, set {WAIT} to more seconds."
            )
        if waited > WARN_AFTER_SECONDS and not warned:
            warned = True
            logger.warning("fsdp_compat: %s must be called on every rank; %d of %d are here", call, count, size)
        time.sleep(min(0.001 + waited / 10, 1.0))
        count = store.add(key, 0)
    _completed[store, meeting] += 1


def _withdraw(store: Any, key: str, count: int) -> bool:
    # A padded count marks this rank's own swap, since two ranks may try the same one at once.
    current = store.get(key)
    mine = b" " * (dist.get_rank() + 1) + str(count - 1).encode()
    return int(current) == count and store.compare_set(key, current, mine) == mine


def _limits(group: Any) -> tuple[float, float]:
    """How long to wait: in general, and for rank 0 while it is alone. Both end before the peers' collectives do."""
    if text := os.environ.get(WAIT, "").strip():
        try:
            if float(text) > 0:
                return float(text), float(text)
        except ValueError:
            pass
        raise FsdpCompatError(f"{WAIT} must be a positive number of seconds, not {text!r}")
    try:
        timeout = min(group._get_backend(device).options._timeout for device in group._device_types).total_seconds()
    except (AttributeError, RuntimeError, ValueError):  # a backend that does not tell
        timeout = 600.0
    return 0.8 * timeout, min(timeout / 2, LONE_RANK_0_SECONDS)
