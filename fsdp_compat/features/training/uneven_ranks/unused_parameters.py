"""Finds the parameters that no rank used in a backward pass, at no cost to a rank that used all of its own.

A rank with an idle parameter counts itself in the process group's store before it joins the reduction. No reduction
ends before all ranks have joined it, so afterwards the count is final. If it is short of all ranks, one of them used
everything. Otherwise every rank reads the same full count, and they compare their idle parameters in one all-reduce;
while those are the same on every rank, a meeting in the store takes its place. A store that is no server would
grow, so there the count is an all-reduce, which only the ranks with an idle parameter read.

That is too late to leave those parameters out of the reduction. So in the first backward pass, and while a good part of
a unit keeps going unused, the ranks compare ahead of that unit's reduction instead, again in the store where they can.
"""

import secrets
import zlib
from typing import Any, NamedTuple

from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.meetings import agree, holds_everywhere
from fsdp_compat.ranks.rendezvous import Headcount
from fsdp_compat.ranks.store import StoreLost, store_is_a_server

_WORTH_LEAVING_OUT = 0.05  # of a unit's elements
_COMPARISONS_IN_VAIN = 16


class _Parameter(NamedTuple):
    unit: Any
    order: Any  # the same on every rank
    size: int
    idle: set[int]  # positions of the parameters that this rank has not used
    empty: set[int]  # of those, the ones with no gradient from an earlier backward pass


class Unused(NamedTuple):
    unit: Any
    positions: set[int]  # of the parameters that no rank used
    empty: set[int]  # of those, the ones whose gradient is only the zeros of this pass


class Ledger:
    """The reductions that one set of peers has run since gradients were last complete."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.entries: dict[int, _Parameter] = {}
        self.partial = False  # the last reduction left out the replicas
        self.ask_directly = True  # skip the store: at first, and while every rank keeps having idle parameters
        self.were_alike = False  # in the last comparison, all ranks had the same idle parameters
        self.have_differed = False  # this rank knows of a parameter that only some ranks used
        self.round = 0
        self.counts_in_store = store_is_a_server()
        self.headcount = Headcount(secrets.randbits(62))
        self.ahead: dict[int, int] = {}  # by a unit's id: for how many more reductions to compare ahead of them

    def compares_ahead(self, unit: Any) -> bool:
        return (not self.round or bool(self.ahead.get(id(unit)))) and self.peers.size > 1 and self.peers.can_talk()

    def compare_ahead(self, unit: Any, sizes: list[int], idle: set[int], is_bound: bool) -> set[int] | None:
        """Find the positions that no rank used. It is None if some rank `is_bound`, and cannot leave any out."""
        bound, unused = int(is_bound), idle
        if not (self.round and agree(self.peers, "idle", (is_bound, sorted(idle)))):
            ballot = [is_bound, len(idle), *(position not in idle for position in range(len(sizes)))]
            bound, most_idle, *used = self.peers.largest(ballot)
            unused = {position for position in idle if not used[position]}
            self.have_differed |= most_idle > len(unused)
        self.ahead[id(unit)] = max(self.ahead.get(id(unit), 0) - 1, 0)
        if bound:
            return None
        self.weigh(unit, sizes, unused)
        return unused

    def weigh(self, unit: Any, sizes: list[int], unused: set[int]) -> None:
        """Call alike on every rank, with what none of them used."""
        if sum(sizes[position] for position in unused) > _WORTH_LEAVING_OUT * sum(sizes):
            self.ahead[id(unit)] = _COMPARISONS_IN_VAIN

    def record(self, unit: Any, order: Any, size: int, idle: set[int], empty: set[int]) -> None:
        """Call before each reduction of a unit's gradients."""
        if id(unit) in self.entries:
            self.entries[id(unit)].idle.intersection_update(idle)
        else:
            self.entries[id(unit)] = _Parameter(unit, order, size, idle, empty)
        if idle and not self.ask_directly and self.counts_in_store:
            self.headcount.join(self.round)

    def settle(self) -> list[Unused]:
        """Call at the end of a backward pass."""
        if not self.entries or self.partial:
            return []
        entries, self.entries = self.entries, {}
        self.round += 1
        if self.peers.can_talk() if self.ask_directly else self._all_have_idle(entries):
            return self._compare(sorted(entries.values(), key=lambda entry: entry.order))
        return []

    def _all_have_idle(self, entries: dict[int, _Parameter]) -> bool:
        if self.counts_in_store:
            has_idle = self.headcount.has_joined  # in any of the pass's reductions
            are_all = has_idle and self._all_ranks_counted()
        else:
            has_idle = any(entry.idle for entry in entries.values())
            are_all = holds_everywhere(self.peers, has_idle)
        self.have_differed |= has_idle and not are_all
        return are_all

    def _all_ranks_counted(self) -> bool:
        import torch.distributed as dist

        self.peers.wait_for_device()
        try:
            return self.headcount.close() == self.peers.size
        except StoreLost:
            if self.peers.size < dist.get_world_size():
                raise
            return False  # its host is a peer and has finished. After a full count it would be waiting to compare

    def _compare(self, entries: list[_Parameter]) -> list[Unused]:
        used = [int(position not in entry.idle) for entry in entries for position in range(entry.size)]
        digest = zlib.crc32(bytes(used))
        if self.were_alike and agree(self.peers, "idle", digest):
            one_used_all = int(all(used))
        else:
            ballot = [self.headcount.name, all(used), digest, -digest, *used]
            self.headcount.name, one_used_all, highest, lowest, *used = self.peers.largest(ballot)
            self.were_alike = highest == -lowest
            self.have_differed |= not self.were_alike
        self.ask_directly = not one_used_all
        start, found = 0, []
        for entry in entries:
            if unused := {position for position in entry.idle if not used[start + position]}:
                found.append(Unused(entry.unit, unused, unused & entry.empty))
            start += entry.size
        return found
