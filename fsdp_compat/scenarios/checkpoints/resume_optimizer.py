"""A resumed run must end where an uninterrupted one ends."""

from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case
from fsdp_compat.scenarios.saving import resume

RESTARTED = "differ from one process"
CASES = [
    Case(resume, (1, "sharded"), fails_with=RESTARTED, proven_on=("latest",)),
    Case(resume, (2, "sharded"), fails_with=RESTARTED, proven_on=("v4.57",), needs=FSDP2_TRAINER),
    Case(resume, (2, "unused"), fails_with="Missing optimizer state", proven_on=("latest",), needs=FSDP2_TRAINER),
]
