"""Tells ranks that are about to share a collective whether they all hold one fact, without waiting for the device."""

import zlib

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.rendezvous import WAIT, Meeting, meet, patient_limit
from fsdp_compat.ranks.store import store_is_a_server

_UNEVEN = "They may run different units, or different numbers of passes."


def agree(peers: Peers, purpose: str, fact: object, if_absent: str = _UNEVEN) -> bool:
    """The same answer on every peer."""
    if not store_is_a_server():  # a file would grow with every meeting
        digest = zlib.crc32(repr(fact).encode())
        return peers.largest([digest, -digest]) == [digest, -digest]
    agreed = True
    for group in peers.groups:
        if group.size() > 1:
            agreed &= _meet(group, purpose, repr((fact, agreed)), if_absent)
    return agreed


def holds_everywhere(peers: Peers, fact: bool) -> bool:
    """A collective, for which only the ranks where the fact holds wait."""
    import torch
    import torch.distributed as dist

    with torch.inference_mode(False):
        everywhere = torch.full((1,), int(fact), device=peers.device)
        for group in peers.groups:
            dist.all_reduce(everywhere, op=dist.ReduceOp.MIN, group=group)
    return fact and bool(everywhere)


def _meet(group: object, purpose: str, topic: str, if_absent: str) -> bool:
    limit = patient_limit(group)
    meeting = meet(purpose, group, lambda waited, _: waited < limit, topic)
    if meeting is Meeting.MISSED:
        raise FsdpCompatError(
            f"Some ranks did not come to this one's next collective within {limit:.0f} s. {if_absent} "
            f"If they are only slow, set {WAIT} to more seconds."
        )
    return meeting is Meeting.AGREED
