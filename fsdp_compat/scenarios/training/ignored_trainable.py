"""A module that accelerate is told to ignore trains on the whole batch."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, plain_trainer
from fsdp_compat.scenarios.case import Case


def ignored_norm(fsdp: int) -> str:
    jobs.launch(fsdp, ignored_modules=r"model\.norm")
    return plain_trainer.expect_as_alone(per_device_train_batch_size=1, gradient_accumulation_steps=2)


NEEDS = {"accelerate": Range("1.11"), "torch": Range("2.7")}
CASES = [
    Case(ignored_norm, (fsdp,), fails_with="wrong: .*weights", proven_on=("latest", "v4.57"), needs=NEEDS)
    for fsdp in (1, 2)
]
