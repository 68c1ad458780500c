"""Looks for weights that training pulls apart, in so few passes that a settled step pays nothing. Imports no torch."""

from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import reduces_gradients

# Accumulation and warm-up delay a weight's first update, so one look is not enough.
COMPARED = [2**power for power in range(11)]


class Comparing(Handler):
    """It counts the backward passes that reduce, since all ranks make equally many of those."""

    passes = 0

    def after_backward(self) -> None:
        if all(reduces_gradients(self.root)):
            self.passes += 1
            if self.passes == COMPARED[-1]:
                self.stand_down()
            if self.passes in COMPARED:
                self.compare()

    def compare(self) -> None:
        """It may run a collective, and stands down once it knows."""
        raise NotImplementedError
