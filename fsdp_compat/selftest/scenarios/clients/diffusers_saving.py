"""A UNet and its LoRA are saved whole."""

from fsdp_compat.selftest.scenarios.case import Case
from fsdp_compat.selftest.scenarios.diffusion_jobs import NEEDS, job

FAILS = "wrong: .*the saved|invalid python storage"
CASES = [
    Case(job, args, fails_with=FAILS, proven_on=("clients",), needs=NEEDS)
    for args in [(1, "bare"), (2, "bare"), (1, "lora", "bare")]
]
