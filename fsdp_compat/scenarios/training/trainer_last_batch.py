"""Trainer with accumulation ends where one process ends with the whole batch."""

from fsdp_compat.scenarios import jobs, plain_trainer
from fsdp_compat.scenarios.case import Case


def accumulate() -> str:
    jobs.launch(1)
    return plain_trainer.expect_as_alone(per_device_train_batch_size=1, gradient_accumulation_steps=2)


CASES = [Case(accumulate, fails_with="size of tensor", proven_on=("v4.46",))]
