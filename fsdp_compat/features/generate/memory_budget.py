"""Decides how many units a call of `generate` keeps gathered."""

import itertools

from fsdp_compat.engine.messages import note
from fsdp_compat.features.generate.on_demand import Gathering
from fsdp_compat.fsdp import devices
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.votes import largest

ID = "gather-for-generate"
SAFE_SHARE = 0.5  # of the free memory; the rest is for the cache and the activations


def keep_what_fits(gathering: Gathering) -> bool:
    """Marks as many units to stay as fit on every rank, unless all do. Returns whether all do. A collective."""
    split = [copy for copy in gathering.copies if copy.shard_groups]
    if not split or gathering.entangled:
        return False
    count = -largest(Peers((split[0].shard_groups[0],), split[0].device), [-_fitting(gathering)])[0]
    note(ID, f"generate keeps {count} of {len(split)} units gathered")
    for copy in split[:count]:
        copy.stays = True
    return count == len(split)


def _fitting(gathering: Gathering) -> int:
    sizes = [copy.bytes_needed() for copy in gathering.copies if copy.shard_groups]
    room = SAFE_SHARE * devices.free_bytes(gathering.copies[0].device) - max(size.passing for size in sizes)
    return sum(total <= room for total in itertools.accumulate(size.whole for size in sizes))
