"""One FSDP2 unit with activation checkpointing trains as one process does."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, plain_trainer
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def one_unit() -> str:
    jobs.launch(2, auto_wrap_policy="NO_WRAP", activation_checkpointing=True)
    return plain_trainer.expect_as_alone()


NEEDS = FSDP2_TRAINER | {"accelerate": Range("1.8")}
CASES = [Case(one_unit, fails_with="'NoneType' object is not callable", proven_on=("latest", "v4.57"), needs=NEEDS)]
