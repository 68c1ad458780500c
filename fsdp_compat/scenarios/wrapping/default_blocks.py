"""Auto wrap with no layer named must make a unit of each block."""

from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def unnamed(fsdp: int, situation: str) -> str:
    jobs.launch(fsdp)
    model = tricky.build("tied-head")
    if situation == "absent-class":
        model._no_split_modules = ["Block", "AudioLayer"]
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


def second_model(fsdp: int) -> str:
    jobs.launch(fsdp)
    accelerator, _, _ = jobs.prepare(toys.llama())
    return tricky.expect_sharded_and_right(accelerator.prepare(tricky.build("plain")), tricky.build("plain"))


CASES = [
    Case(unnamed, (1, "plain"), fails_with="1 units|Could not find", proven_on=("latest", "v4.57", "v4.44", "oldest")),
    Case(unnamed, (2, "plain"), fails_with="1 units", proven_on=("latest", "v4.57"), needs=FSDP2_ACCELERATE),
    Case(unnamed, (2, "absent-class"), fails_with="Could not find", proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
    Case(second_model, (1,), fails_with="1 units", proven_on=("latest",)),
]
