"""Records each allocation and release, and afterwards finds the peak and what it was made of."""

import enum
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field


class Use(enum.Enum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    GATHERED = "gathered"
    ACTIVATIONS = "activations"
    LOGITS = "logits"  # with the loss's copies of them; they count among the activations too
    FILE = "file"  # a checkpoint's bytes, which the system maps and may drop


class Phase(enum.Enum):
    LOADING = "while the model loads"
    WRAP = "while the model is sharded"
    FORWARD = "in the forward pass"
    LOSS = "in the loss or its gradient"
    BACKWARD = "in the backward pass"
    CLIPPING = "while the gradients are clipped"
    STEP = "in the optimizer's step"


_FIRST_USE = {
    Phase.LOADING: Use.WEIGHTS,
    Phase.WRAP: Use.WEIGHTS,
    Phase.CLIPPING: Use.GRADIENTS,
    Phase.STEP: Use.OPTIMIZER,
}


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage. What it is used for may come out only later, when it is gathered into or reduced."""

    on_card: bool
    use: Use
    has_values: bool
    size: int = 0
    sources: list["Allocation"] = field(default_factory=list)  # those that were copied into it
    replaces: "Allocation | None" = None  # if that one is released next, the two are one on a GPU

    def used_as(self, use: Use) -> None:
        """Whatever was taken for an activation on its way here gets this use too."""
        if self.use is Use.ACTIVATIONS:
            self.use = use
            for source in self.sources:
                source.used_as(use)


@dataclass
class Peak:
    size: int = 0
    phase: Phase = Phase.LOADING
    parts: Counter[Use] = field(default_factory=Counter)  # at that moment
    most: Counter[Use] = field(default_factory=Counter)  # each at its own largest


class MemoryLedger:
    def __init__(self) -> None:
        self.phase = Phase.LOADING
        self.changes: list[tuple[Allocation, int, Phase]] = []

    def allocate(self, size: int, on_card: bool, has_values: bool) -> Allocation:
        block = Allocation(on_card, _FIRST_USE.get(self.phase, Use.ACTIVATIONS), has_values)
        self.resize(block, size)
        return block

    def resize(self, block: Allocation, size: int) -> None:
        is_replaced = bool(self.changes) and self.changes[-1][0].replaces is block
        self.changes.insert(len(self.changes) - is_replaced, (block, size - block.size, self.phase))
        block.size = size

    def peak(self, on_card: bool, phases: Container[Phase] = frozenset(Phase)) -> Peak:
        peak, held, total = Peak(), Counter[Use](), 0
        for block, change, phase in list(self.changes):
            if block.on_card != on_card or block.use is Use.FILE:
                continue
            total += change
            for use in (Use.LOGITS, Use.ACTIVATIONS) if block.use is Use.LOGITS else (block.use,):
                held[use] += change
                peak.most[use] = max(peak.most[use], held[use])
            if total > peak.size and phase in phases:
                peak.size, peak.phase, peak.parts = total, phase, held.copy()
        return peak


ledger = MemoryLedger()  # a process runs one job
