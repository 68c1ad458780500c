"""Looks for weights that training pulls apart, in so few passes that a settled step pays nothing. Imports no torch."""

from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import reduces_gradients

# Accumulation and warm-up delay a weight's first update, so one look is not enough.
COMPARED = [2**power for power in range(11)]


class Passes:
    """Counts the backward passes that reduce, since all ranks make equally many of those."""

    def __init__(self) -> None:
        self.count = 0

    def is_compared(self, handler: Handler) -> bool:
        """Call it once after each backward pass. At the last that is compared, the handler stands down."""
        if not all(reduces_gradients(handler.root)):
            return False
        self.count += 1
        if self.count == COMPARED[-1]:
            handler.stand_down()
        return self.count in COMPARED
