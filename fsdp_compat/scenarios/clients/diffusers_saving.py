"""A UNet is saved whole."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.diffusion_jobs import NEEDS, job

FAILS = "wrong: .*the saved|invalid python storage"
CASES = [Case(job, (fsdp, "bare"), fails_with=FAILS, proven_on=("clients",), needs=NEEDS) for fsdp in (1, 2)]
