"""One channel for each set of ranks that FSDP uses, opened by comparing what those ranks have installed."""

import atexit
import math
import os
import weakref
from typing import Any

import fsdp_compat
from fsdp_compat.engine import this_process, versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.ranks.rendezvous import rendezvous
from fsdp_compat.ranks.store import has_store
from fsdp_compat.tools.guard.channel import Channel
from fsdp_compat.tools.guard.errors import TIMEOUT_VARIABLE
from fsdp_compat.tools.guard.step import Step, describe_difference

DEFAULT_TIMEOUT = 300.0

_by_group: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()
_by_world: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Channel]]" = weakref.WeakKeyDictionary()


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        seconds = float(text.removesuffix("s")) if text else DEFAULT_TIMEOUT
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise FsdpCompatError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, such as 60; it is {text!r}")
    return seconds


def channels(*groups: Any) -> list[Channel]:
    """The channels of these process groups. None, and a group of one rank, need no channel."""
    return [_by_group.get(group) or _find(group) for group in groups if group is not None and _has_peers(group)]


def open_channel(group: Any) -> Channel | None:
    """The channel of this group's ranks (None means all ranks), if they share a sharded model."""
    import torch.distributed as dist

    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or not (known := _by_world.get(dist.group.WORLD)):
        return None
    channel = _by_group.get(group) or known.get(_members(group))
    if channel:
        _by_group[group] = channel
    return channel


@atexit.register
def leave(how: str = "exited") -> None:
    """Tell the ranks that wait for this one, now or later, that it will not come."""
    for known in list(_by_world.values()):
        for channel in known.values():
            channel.leave(how)


def demand(channel: Channel, step: Step, subject: str, advice: str) -> None:
    """Raise GuardError on every rank of the channel unless all are at `step`."""
    if steps := channel.meet(step):
        channel.fail(f"the ranks disagree on {subject}:\n{describe_difference(steps)}\n{advice}")


def _has_peers(group: Any) -> bool:
    import torch.distributed as dist

    if group in _by_group:
        return True
    if group.size() == 1 or dist.get_backend(group) == "fake":  # a memory estimator only pretends to have peers
        return False
    if not has_store():
        warn_once("the guard is off: it needs the process group's store, and MPI has none. Use NCCL or gloo for it")
    return has_store()


def _find(group: Any) -> Channel:
    import torch.distributed as dist

    # Groups with the same members share a channel, or ranks that entered different models would never meet.
    known = _by_world.setdefault(dist.group.WORLD, {})
    ranks = _members(group)
    if ranks not in known:
        known[ranks] = Channel(rendezvous("guard", group), ranks, dist.get_rank(), timeout())
        advice = "Give every rank the same packages and the same FSDP_COMPAT_DISABLE, _ENABLE and _ONLY."
        demand(known[ranks], Step("start", "starts to shard a model", _software()), "their software", advice)
    _by_group[group] = known[ranks]
    return known[ranks]


def _members(group: Any) -> tuple[int, ...]:
    import torch.distributed as dist

    return tuple(sorted(dist.get_process_group_ranks(group)))


def _software() -> dict[str, str]:
    found = {package: versions.version_text(package) or "absent" for package in versions.NEWEST_VERIFIED}
    # A pending patch counts as active: one rank may simply have imported more than another.
    is_on = this_process.registry.is_on
    patches = {f"patch {status.id}": "active" if is_on(status.id) else "inactive" for status in fsdp_compat.status()}
    return {"fsdp_compat": fsdp_compat.__version__, **found, **patches}
