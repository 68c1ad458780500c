"""Trainer must be able to read the random state that it saved."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.saving import resume

CASES = [Case(resume, (1, "full"), fails_with="Weights only load failed", proven_on=("v4.45",))]
