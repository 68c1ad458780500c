"""Tells ranks that are about to share a collective whether they all hold one fact, without waiting for the device."""

import zlib

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.peers import Peers, store_is_a_server
from fsdp_compat.fsdp.tensors import collective_timeout
from fsdp_compat.ranks.rendezvous import WAIT, Meeting, limits, rendezvous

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


def _meet(group: object, purpose: str, topic: str, if_absent: str) -> bool:
    limit = max(limits(group)[0], collective_timeout(group))  # stock's collective would wait that long
    meeting = rendezvous(purpose, group).meet(lambda waited, _: waited < limit, topic)
    if meeting is Meeting.MISSED:
        raise FsdpCompatError(
            f"Some ranks did not come to this one's next collective within {limit:.0f} s. {if_absent} "
            f"If they are only slow, set {WAIT} to more seconds."
        )
    return meeting is Meeting.AGREED
