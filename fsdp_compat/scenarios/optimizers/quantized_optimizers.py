"""An optimizer with quantized state trains about as on one process, and resumes exactly."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case
from fsdp_compat.scenarios.optimizing import job

NO_GATHER = "Boolean value of Tensor|cannot be restored into|OptimState.bit dispatch|Weights only load failed"
NO_KERNEL = "does not have a sharding strategy|got mixed"


def case(fsdp: int, kind: str, *flags: str, fails_with: str = NO_GATHER, ranks: int = 2) -> Case:
    needs = {"bitsandbytes" if kind.startswith("bnb") else "torchao": Range()} | FSDP2_ACCELERATE
    return Case(
        job, (fsdp, kind, *flags, "resume"), fails_with=fails_with, proven_on=("clients",), needs=needs, ranks=ranks
    )


CASES = [
    case(2, "bnb-adamw", "sharded", fails_with=NO_KERNEL, ranks=3),
    case(2, "bnb-ademamix", fails_with=NO_KERNEL),
    case(1, "bnb-adamw", "late"),
    case(1, "bnb-adamw", "late", "flat", "sharded"),
    case(1, "bnb-paged"),
    case(1, "torchao-8bit", "sharded"),
    case(1, "torchao-4bit"),
    case(2, "torchao-8bit"),
]
