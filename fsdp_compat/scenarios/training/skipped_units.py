"""FSDP2 ranks that skip a tower or an expert must get one process's result."""

from typing import Any

from fsdp_compat.scenarios.case import FSDP2, Case
from fsdp_compat.scenarios.skipping import experts_as_units, text_only_evaluation, text_only_ranks


def case(job: Any, *flags: str, also: tuple[str, ...] = (), ranks: int = 2) -> Case:
    stacks = ("latest", *also)
    return Case(
        job, (2, *flags), fails_with="^(crash|hang|wrong)", proven_on=stacks, needs=FSDP2, ranks=ranks, hangs=True
    )


CASES = [
    case(text_only_ranks, also=("v4.57", "v4.45")),
    case(text_only_ranks, "no-sync", "bf16", also=("v4.57",)),
    case(text_only_ranks, "projector", "zero2"),
    case(experts_as_units, "accumulate", also=("v4.57",), ranks=3),
    case(experts_as_units, "hybrid", "offload", ranks=4),
    case(text_only_evaluation, "zero2"),
]
