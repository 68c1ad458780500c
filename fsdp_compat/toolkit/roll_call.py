"""Waits until every rank has made a call, through the process group's store.

Ranks that wait in some collective are not disturbed, and a collective's timeout does not apply. Imports no torch.
"""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from fsdp_compat.problems import FsdpCompatError, logger

WAIT = "FSDP_COMPAT_SAVE_WAIT"
LONE_RANK_0_SECONDS = 120.0
WARN_AFTER_SECONDS = 20.0
_COMPLETE = 1 << 32  # added to a meeting's count once all ranks are there
_held: collections.Counter[tuple[Any, int, str]] = collections.Counter()
_epochs: dict[tuple[Any, int, str], int] = {}

Patience = Callable[[float, int], bool]  # (seconds waited, ranks present) -> wait on?


def roll_call(call: str, way_out: str, group: Any = None, *, often_alone: bool = False) -> None:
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

    if not meet(call, patience, group):
        raise FsdpCompatError(
            f"{call} was called on {present} of {size} ranks, and the others did not join within {seconds:.0f} s. "
            f"The model is sharded, so the call did nothing. {way_out} "
            f"If the other ranks are only slow, set {WAIT} to more seconds."
        )


def has_peers(group: Any = None) -> bool:
    """False too for the fake process groups of memory estimators."""
    import torch.distributed as dist

    return dist.is_initialized() and dist.get_world_size(group) > 1 and dist.get_backend(group) != "fake"


def meet(name: str, patience: Patience, group: Any = None) -> bool:
    """True on every rank once all have come. False on a rank that has lost patience; the others then wait on.

    torchrun's store can outlive a restart, and its count of restarts differs from machine to machine. So the group's
    first rank starts an epoch in the store, and until a meeting has been held only that rank declares one complete.
    """
    import torch.distributed as dist

    store, group = dist.distributed_c10d._get_default_store(), group or dist.group.WORLD
    size, leads = group.size(), group.rank() == 0
    place = f"fsdp_compat/{name}/{dist.get_global_rank(group, 0)}-{dist.get_global_rank(group, size - 1)}/{size}"
    mine = store, dist.get_rank(), place
    if leads and mine not in _epochs:
        _epochs[mine] = store.add(place, 1)
    began, key, is_dead = time.monotonic(), "", False
    while True:
        epoch = _epochs.get(mine) or store.add(place, 0)
        current = f"{place}/{epoch}/{_held[mine]}"
        count = store.add(current, int(current != key))
        if current != key:
            if key:
                store.delete_key(key)  # an earlier job's
            key, is_dead = current, count > _COMPLETE
        if count == size and mine in _epochs:
            count = int(store.compare_set(key, str(size), str(_COMPLETE + size)))
        waited = time.monotonic() - began
        if (count > _COMPLETE and not is_dead) or not patience(waited, count % _COMPLETE):
            break
        time.sleep(min(0.001 + waited / 10, 0.25))
    remaining = store.add(key, -1)  # it may have been declared complete just now
    if remaining < _COMPLETE or is_dead:
        return False
    if remaining == _COMPLETE:
        store.delete_key(key)
    _epochs[mine] = epoch
    _held[mine] += 1
    return True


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
    try:
        timeout = min(group._get_backend(device).options._timeout for device in group._device_types).total_seconds()
    except (AttributeError, RuntimeError, ValueError):  # a backend that does not tell
        timeout = 600.0
    return 0.8 * timeout, min(timeout / 2, LONE_RANK_0_SECONDS)
