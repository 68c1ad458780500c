"""Stops ranks whose collectives paired up different units. Units of one size pass for each other without an error."""

import zlib

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.meetings import agree


class Trail:
    """Holds digests of the order of this rank's collectives since the ranks last compared theirs."""

    def __init__(self) -> None:
        self.gathers = self.reductions = 0
        self.reductions_of_pass = 0  # replicas share no others
        self.is_compared = False  # all peers have met since this rank's last reduction

    @property
    def has_reduced(self) -> bool:
        """Has the latest backward pass held a reduction that the ranks have yet to compare?"""
        return bool(self.reductions_of_pass)

    def begin_backward(self) -> None:
        self.reductions_of_pass, self.is_compared = 0, False

    def add(self, unit: int, is_gather: bool) -> None:
        step = b"%d," % unit
        if is_gather:
            self.gathers = zlib.crc32(step, self.gathers)
        else:
            self.reductions = zlib.crc32(step, self.reductions)
            self.reductions_of_pass = zlib.crc32(step, self.reductions_of_pass)
            self.is_compared = False

    def compare(self, peers: Peers) -> None:
        """Call it on all of these peers. It raises on all or on none."""
        alike = agree(peers.within_replica(), "order", (self.gathers, self.reductions))
        if len(peers.groups) > 1:
            alike &= agree(peers.across_replicas(), "order", (self.reductions_of_pass, alike))
        self.gathers = self.reductions = self.reductions_of_pass = 0
        self.is_compared = True
        if not alike:
            raise FsdpCompatError(
                "The ranks ran different units in this step, for the first time and with arguments of one structure, "
                "so FSDP mixed those units' weights and gradients. Do not step on them. Set "
                "`model.fsdp_skips_units = True` before the first forward pass, and the ranks will join the "
                "collectives of the units that they skip."
            )
