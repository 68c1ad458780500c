"""Trainer's sharded checkpoint of a peft model must hold the adapter as one process writes it."""

from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import FSDP2_TRAINER, PEFT, Case


def checkpoint(fsdp: int, flags: str) -> str:
    saving.launch(fsdp, flags)
    return saving.expect_saved(saving.checkpointed(flags), reference.adam(saving.build(flags), saving.batch(flags), 2))


FAULT = "nothing was written"
CASES = [
    Case(checkpoint, (1, "head+sharded"), fails_with=FAULT, proven_on=("latest", "v4.44"), needs=PEFT),
    Case(checkpoint, (2, "lora+sharded"), fails_with=FAULT, proven_on=("v4.57",), needs=PEFT | FSDP2_TRAINER),
]
