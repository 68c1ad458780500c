"""An optimizer that was made before the model was sharded trains it."""

from fsdp_compat.scenarios.case import FSDP2, FSDP2_ACCELERATE, Case
from fsdp_compat.scenarios.optimizing import job

IDLE, MAIN = "wrong: .*the update is off by 100", ("latest", "v4.57")
CASES = [
    Case(job, (1, "momentum", "raw", "flat"), fails_with=IDLE, proven_on=(*MAIN, "oldest")),
    Case(job, (1, "adagrad", "flat"), fails_with=IDLE, proven_on=MAIN, ranks=3),
    Case(job, (1, "adagrad", "resume"), fails_with="size of tensor|broadcast shape", proven_on=MAIN),
    Case(job, (2, "adagrad", "raw"), fails_with=IDLE, proven_on=MAIN, needs=FSDP2),
    Case(job, (2, "adagrad", "resume"), fails_with="KeyError", proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
]
