"""Trainer under FSDP1 ends where one process ends, and holds the wrapper."""

from fsdp_compat.scenarios import jobs, plain_trainer
from fsdp_compat.scenarios.case import Case


def train() -> str:
    jobs.launch(1)
    return plain_trainer.expect_as_alone()


CASES = [Case(train, fails_with="must be 2-D", proven_on=("v4.53",), also_without=("call-a-part",))]
