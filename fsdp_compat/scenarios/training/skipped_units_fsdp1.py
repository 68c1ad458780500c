"""FSDP1 ranks that skip a tower or an expert must get one process's result."""

from typing import Any

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.skipping import experts_as_units, text_only_evaluation, text_only_ranks
from fsdp_compat.versions import Range


def case(job: Any, *flags: str, also: tuple[str, ...] = (), ranks: int = 2) -> Case:
    stacks, needs = ("latest", *also), {"torch": Range("2.4")} if "hybrid" in flags else {}
    return Case(
        job, (1, *flags), fails_with="^(crash|hang|wrong)", proven_on=stacks, needs=needs, ranks=ranks, hangs=True
    )


CASES = [
    case(text_only_ranks, also=("v4.57", "v4.44")),
    case(text_only_ranks, "no-sync", "bf16", also=("v4.57",)),
    case(text_only_ranks, "projector", "prefetch"),
    case(experts_as_units, "accumulate", also=("oldest",), ranks=3),
    case(experts_as_units, "no-sync", "zero2", "flat"),
    case(experts_as_units, "no-sync", "no-shard"),
    case(experts_as_units, "hybrid", "offload", "flat", ranks=4),
    case(text_only_evaluation, "zero2"),
]
