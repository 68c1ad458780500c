"""FSDP2 ranks that skip a tower or an expert must get one process's result."""

from typing import Any

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.skipping import APART, LLAVA, experts_as_units, text_only_evaluation, text_only_ranks

NEEDS = LLAVA | {"torch": Range("2.7")}  # torch 2.6 asks CUDA to wait for an unused prefetch, even on CPU


def case(job: Any, *flags: str, on: str = "latest", ranks: int = 2) -> Case:
    return Case(job, (2, *flags), fails_with=APART, proven_on=(on,), needs=NEEDS, ranks=ranks, hangs=True)


CASES = [
    case(text_only_ranks),
    case(text_only_ranks, "no-sync", "bf16", on="v4.57"),
    case(text_only_ranks, "projector", "zero2", on="v5.0"),
    case(experts_as_units, "hybrid", "offload", ranks=4),
    case(text_only_evaluation),
]
