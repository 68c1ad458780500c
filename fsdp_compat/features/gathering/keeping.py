"""Decides how many units a call of `generate` keeps gathered."""

import contextlib
import itertools
import time
from collections.abc import Iterator

from fsdp_compat.engine import settings
from fsdp_compat.engine.messages import advise, note
from fsdp_compat.features.gathering.on_demand import Gathering
from fsdp_compat.fsdp import devices
from fsdp_compat.fsdp.peers import Peers

ID = "gather-for-generate"
SAFE_SHARE = 0.5  # of the free memory; the rest is for the cache and the activations
SLOW_SECONDS = 30.0


def keep_what_fits(gathering: Gathering) -> bool:
    """Marks as many units to stay as fit on every rank, unless all do. Returns whether all do. A collective."""
    split = [copy for copy in gathering.copies if copy.shard_groups]
    if not split or gathering.entangled:
        return False
    count = -Peers((split[0].shard_groups[0],), split[0].device).largest([-_fitting(gathering)])[0]
    note(ID, f"generate keeps {count} of {len(split)} units gathered")
    for copy in split[:count]:
        copy.stays = True
    return count == len(split)


@contextlib.contextmanager
def advising(gathering: Gathering) -> Iterator[None]:
    began = time.monotonic()
    yield
    split = [copy for copy in gathering.copies if copy.shard_groups]
    is_slow = time.monotonic() - began > SLOW_SECONDS and not all(copy.stays for copy in split)
    if is_slow and not gathering.entangled and _fitting(gathering) == len(split):
        advise(
            "generate gathers every layer again for each token, though the whole model would fit. "
            f"To gather it once for each call, set {settings.ENABLE}={ID}"
        )


def _fitting(gathering: Gathering) -> int:
    sizes = [copy.bytes_needed() for copy in gathering.copies if copy.shard_groups]
    room = SAFE_SHARE * devices.free_bytes(gathering.copies[0].device) - max(size.passing for size in sizes)
    return sum(total <= room for total in itertools.accumulate(size.whole for size in sizes))
