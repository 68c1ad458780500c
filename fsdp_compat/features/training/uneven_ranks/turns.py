"""How ranks that want different collectives choose the next one.

Each rank votes with a request, and the largest wins. A rank that did not ask for the winner shadows it: it gathers
and discards, or reduces zeros. Then it votes again.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.votes import largest

FIRST_PASSES = 3  # the ranks vote in this many, and in as many again after each sign that they differ
NO_REQUEST = -1  # below every request
_NO_INPUTS = -(1 << 40)  # below every fingerprint and its negative


class Collective(enum.IntEnum):
    # A gather goes first, so that no rank must reduce a unit while it is half way through that unit's backward.
    REDUCE = 0
    GATHER = 1


class Request(NamedTuple):
    """The collective that a rank is about to start. The fields stand in the order in which they decide a vote."""

    collective: Collective
    # Ranks that are busy off the main chain, or further back, go first: the others then wait for them once.
    is_off_chain: bool
    is_forward: bool
    position: int  # of the unit

    def encode(self, units: int) -> int:
        kind = 4 * self.collective + 2 * self.is_off_chain + self.is_forward
        return kind * units + (units - 1 - self.position if self.is_forward else self.position)

    @classmethod
    def decode(cls, number: int, units: int) -> "Request":
        kind, priority = divmod(number, units)
        is_forward = bool(kind & 1)
        return cls(Collective(kind // 4), bool(kind & 2), is_forward, units - 1 - priority if is_forward else priority)


@dataclasses.dataclass
class Voters:
    """One set of peers, and what they have learnt from their votes. Every field is the same on all of them."""

    peers: Peers
    passes_left: float  # in which they vote ahead of each collective
    inputs_have_differed: bool = False
    have_diverged: bool = False

    def vote(self, request: int, inputs: int | None) -> tuple[int, bool]:
        """Return the winning request, and whether every rank made it. `inputs` is a fingerprint to compare."""
        compared = [_NO_INPUTS, _NO_INPUTS] if inputs is None else [inputs, -inputs]
        ballot = [request, -request, *compared]
        winner, minus_lowest, highest_inputs, minus_lowest_inputs = largest(self.peers, ballot)
        if winner == NO_REQUEST and inputs is not None and highest_inputs != -minus_lowest_inputs:
            self.inputs_have_differed = True
            self.passes_left = max(self.passes_left, FIRST_PASSES + 1)
        return winner, winner == -minus_lowest

    def note_divergence(self) -> None:
        self.have_diverged = True
        # If the arguments gave no warning this time, they will give none next time.
        self.passes_left = max(self.passes_left, FIRST_PASSES) if self.inputs_have_differed else math.inf

    def count_down(self, passes: float) -> None:
        self.passes_left = max(self.passes_left - passes, 0)
