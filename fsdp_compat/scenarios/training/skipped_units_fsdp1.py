"""FSDP1 ranks that skip a tower or an expert must get one process's result."""

from typing import Any

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.skipping import APART, LLAVA, experts_as_units, text_only_evaluation, text_only_ranks


def case(job: Any, *flags: str, on: str = "latest", ranks: int = 2) -> Case:
    needs = ({} if job is experts_as_units else LLAVA) | ({"torch": Range("2.4")} if "hybrid" in flags else {})
    off = ("replicas-start-apart",) * ("no-shard" in flags)  # it would stop replicas that pair up different units
    return Case(
        job, (1, *flags), fails_with=APART, proven_on=(on,), needs=needs, ranks=ranks, hangs=True, also_without=off
    )


CASES = [
    case(text_only_ranks),
    case(text_only_ranks, "projector", "prefetch", "no-sync", "bf16", on="v4.57"),
    case(experts_as_units, "no-sync", "zero2", "flat", on="oldest"),
    case(experts_as_units, "no-sync", "no-shard"),
    case(experts_as_units, "hybrid", "offload", "flat", ranks=4),
    case(text_only_evaluation),
]
