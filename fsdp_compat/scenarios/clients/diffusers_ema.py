"""A moving average that was made before or after the sharding validates and saves as on one process."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.diffusion_jobs import NEEDS, job

FAILS = "got mixed|size of tensor"
CASES = [
    Case(job, args, fails_with=FAILS, proven_on=("clients",), needs=NEEDS) for args in [(2,), (1, "late"), (2, "lora")]
]
