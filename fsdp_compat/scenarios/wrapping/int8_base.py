"""An 8-bit base is sharded, and trains."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.qlora import NEEDS, job

CASES = [
    Case(job, args, fails_with="no attribute 'CB'|instance of type Int8Params", proven_on=stacks, needs=NEEDS)
    for args, stacks in [
        ((1, "int8", "checkpointing"), ("clients", "v5.0")),
        ((1, "int8", "trainer", "flat", "bias", "resume", "generate"), ("clients",)),
        ((2, "int8", "sharded", "resume"), ("clients", "v5.0")),
        ((2, "int8", "trainer", "ram", "generate"), ("clients",)),
    ]
]
