"""Auto wrap with no layer named must make a unit of each block that the model declares."""

import torch

from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def absent_class(fsdp: int) -> str:
    jobs.launch(fsdp)
    model = tricky.build("tied-head")
    model._no_split_modules = ["Block", "AudioLayer"]
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


def second_model(fsdp: int) -> str:
    jobs.launch(fsdp)
    accelerator, _, _ = jobs.prepare(toys.llama())
    second = tricky.build("plain")
    second._no_split_modules = ["Block"]
    second, _ = accelerator.prepare(second, torch.optim.SGD(second.parameters(), lr=0.1))
    return tricky.expect_sharded_and_right(second, tricky.build("plain"))


CASES = [
    Case(second_model, (1,), fails_with="1 units", proven_on=("latest", "v4.57")),
    Case(second_model, (2,), fails_with="Could not find", proven_on=("latest",), needs=FSDP2_ACCELERATE),
    Case(absent_class, (1,), fails_with="Could not find", proven_on=("v4.57", "v4.44")),
    Case(absent_class, (2,), fails_with="Could not find", proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
]
