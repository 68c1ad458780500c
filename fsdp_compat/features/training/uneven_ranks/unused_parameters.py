"""Finds the parameters that no rank used in a backward pass, at no cost to ranks that have always used all of theirs.

A rank with an idle parameter counts itself in the process group's store before it joins the reduction. The count is
final once the ranks have met after the pass, or else once the reduction has ended on the device. If it is short of all
ranks, one of them used everything. Otherwise every rank reads the same full count, and they compare their idle
parameters. While all have some, and for good once all know that they differ, they compare without a count.

They compare in the store, so that no rank waits for its device. A store that is no server would grow, so there they
compare in an all-reduce, and the count is another, which only the ranks with an idle parameter read.

That is too late to leave those parameters out of the reduction. So in the first backward pass, and while a good part of
a unit keeps going unused, the ranks compare ahead of that unit's reduction instead.
"""

import secrets
from typing import NamedTuple

from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.states import ParamGroup
from fsdp_compat.ranks.meetings import largest_in_store
from fsdp_compat.ranks.rendezvous import Headcount
from fsdp_compat.ranks.store import StoreLost, store_is_a_server
from fsdp_compat.ranks.votes import holds_everywhere, largest

_WORTH_LEAVING_OUT = 0.05  # of a unit's elements
_COMPARISONS_IN_VAIN = 16


class _Reduction(NamedTuple):
    idle: set[int]  # positions of the parameters that this rank has not used
    empty: set[int]  # of those, the ones with no gradient from an earlier backward pass


class Unused(NamedTuple):
    unit: ParamGroup
    positions: set[int]  # of the parameters that no rank used
    empty: set[int]  # of those, the ones whose gradient is only the zeros of this pass


class Ledger:
    """Holds the reductions that one set of peers has run since gradients were last complete."""

    def __init__(self, peers: Peers, counts: dict[ParamGroup, int]) -> None:
        """`counts` has the number of parameters of each unit, in one order on every rank."""
        self.peers, self._counts = peers, counts
        self.entries: dict[ParamGroup, _Reduction] = {}
        self.partial = False  # the last reduction left out the replicas
        self.have_differed = False  # this rank knows of a parameter that only some ranks used
        self._all_know_it = False
        self._skips_count = True
        self._settled_passes = 0
        self._has_server = store_is_a_server()
        self._headcount = Headcount(secrets.randbits(62))
        self._ahead: dict[ParamGroup, int] = {}  # for how many more of a unit's reductions to compare ahead of them

    def compares_ahead(self, unit: ParamGroup) -> bool:
        is_due = not self._settled_passes or bool(self._ahead.get(unit))
        return is_due and self.peers.size > 1 and self.peers.can_talk()

    def compare_ahead(self, unit: ParamGroup, sizes: list[int], idle: set[int], is_bound: bool) -> set[int] | None:
        """Find the positions that no rank used. It is None if some rank `is_bound`, and cannot leave any out."""
        used_here = [position not in idle for position in range(len(sizes))]
        any_bound, used = self._used_anywhere(is_bound, used_here, in_store=self._settled_passes > 0)
        self._ahead[unit] = max(self._ahead.get(unit, 0) - 1, 0)
        if any_bound:
            return None
        unused = {position for position in idle if not used[position]}
        self.weigh(unit, sizes, unused)
        return unused

    def weigh(self, unit: ParamGroup, sizes: list[int], unused: set[int]) -> None:
        """Call it alike on every rank, with what none of them used."""
        if sum(sizes[position] for position in unused) > _WORTH_LEAVING_OUT * sum(sizes):
            self._ahead[unit] = _COMPARISONS_IN_VAIN

    def record(self, unit: ParamGroup, idle: set[int], empty: set[int]) -> None:
        """Call it before each reduction of a unit's gradients."""
        if unit in self.entries:
            self.entries[unit].idle.intersection_update(idle)
        else:
            self.entries[unit] = _Reduction(idle, empty)
        if idle and not self._skips_count and self._has_server:
            self._headcount.join(self._settled_passes)

    def settle(self, have_met: bool) -> list[Unused]:
        """Call it at the end of a backward pass, and say whether the peers have met since its last reduction."""
        if not self.entries or self.partial:
            return []
        entries, self.entries = self.entries, {}
        self._settled_passes += 1
        must_compare = self.peers.can_talk() if self._skips_count else self._all_have_idle(entries, have_met)
        return self._compare({unit: entries[unit] for unit in self._counts if unit in entries}) if must_compare else []

    def _all_have_idle(self, entries: dict[ParamGroup, _Reduction], have_met: bool) -> bool:
        if self._has_server:
            has_idle = self._headcount.has_joined  # in any of the pass's reductions
            are_all = has_idle and self._all_ranks_counted(have_met)
        else:
            has_idle = any(entry.idle for entry in entries.values())
            are_all = holds_everywhere(self.peers, has_idle)
        self.have_differed |= has_idle and not are_all
        return are_all

    def _all_ranks_counted(self, have_met: bool) -> bool:
        import torch.distributed as dist

        if not have_met:
            self.peers.wait_for_device()
        try:
            return self._headcount.close() == self.peers.size
        except StoreLost:
            if self.peers.size < dist.get_world_size():
                raise
            return False  # its host is a peer and has finished. After a full count it would be waiting to compare

    def _compare(self, entries: dict[ParamGroup, _Reduction]) -> list[Unused]:
        used_here = [at not in entry.idle for unit, entry in entries.items() for at in range(self._counts[unit])]
        one_used_all, used = self._used_anywhere(all(used_here), used_here, in_store=self._settled_passes > 1)
        self._skips_count = not one_used_all or (self._all_know_it and self._has_server)
        start, found = 0, []
        for unit, entry in entries.items():
            if unused := {position for position in entry.idle if not used[start + position]}:
                found.append(Unused(unit, unused, unused & entry.empty))
            start += self._counts[unit]
        return found

    def _used_anywhere(self, fact: bool, used: list[bool], in_store: bool) -> tuple[bool, list[int]]:
        """Tell whether the fact holds on any rank, and for each parameter whether any rank used it."""
        ballot = [self._headcount.name, fact, used.count(False), *used]
        tally = largest_in_store(self.peers, "idle", ballot) if in_store else largest(self.peers, ballot)
        self._headcount.name, holds_anywhere, most_idle, *used_anywhere = tally
        if most_idle > used_anywhere.count(0):
            self.have_differed = self._all_know_it = True
        return bool(holds_anywhere), used_anywhere
