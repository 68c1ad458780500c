"""Tells ranks that are about to share a collective whether they all hold one fact, without waiting for the device."""

import json
import zlib
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.rendezvous import WAIT, Meeting, meet, patient_limit, rendezvous
from fsdp_compat.ranks.store import reaching_store, read, store_is_a_server
from fsdp_compat.ranks.votes import largest

_UNEVEN = "They may run different units, or different numbers of passes."


def agree(peers: Peers, purpose: str, fact: object, if_absent: str = _UNEVEN) -> bool:
    """Do all peers hold this fact? Each gets the same answer."""
    if not store_is_a_server():  # a file would grow with every meeting
        digest = zlib.crc32(repr(fact).encode())
        return largest(peers, [digest, -digest]) == [digest, -digest]
    agreed = True
    for group in peers.groups:
        if group.size() > 1:
            agreed &= _meet(group, purpose, repr((fact, agreed)), if_absent)
    return agreed


def largest_in_store(peers: Peers, purpose: str, values: list[int]) -> list[int]:
    """Find the largest value at each position, over all peers. It takes one meeting where all have the same values."""
    if not store_is_a_server():
        return largest(peers, values)
    values = [int(value) for value in values]
    for group in peers.groups:
        if group.size() > 1 and not _meet(group, purpose, repr(values), _UNEVEN):
            values = _merge(group, purpose, values)
    return values


@reaching_store()
def _merge(group: Any, purpose: str, values: list[int]) -> list[int]:
    """The ranks share one key, and each writes to it only if it has a larger value to add."""
    import torch.distributed as dist

    meetings = rendezvous(purpose, group)
    notes, key = meetings.notes, str(meetings.held)
    stored = notes.compare_set(key, "", json.dumps(values)).decode()
    while (merged := json.dumps([max(pair) for pair in zip(values, json.loads(stored), strict=True)])) != stored:
        stored = notes.compare_set(key, stored, merged).decode()
    _meet(group, purpose, "written", _UNEVEN)
    values = json.loads(read(notes, key))
    _meet(group, purpose, "read", _UNEVEN)
    if dist.get_rank(group) == 0:
        notes.delete_key(key)
    return values


def _meet(group: object, purpose: str, topic: str, if_absent: str) -> bool:
    limit = patient_limit(group)
    meeting = meet(purpose, group, lambda waited, _: waited < limit, topic)
    if meeting is Meeting.MISSED:
        raise FsdpCompatError(
            f"Some ranks did not come to this one's next collective within {limit:.0f} s. {if_absent} "
            f"If they are only slow, set {WAIT} to more seconds."
        )
    return meeting is Meeting.AGREED
