"""Under accelerate's mixed precision, the small updates of a model that was loaded in bf16 add up."""

import copy

from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def small_updates() -> str:
    jobs.launch(2)
    model, batch = toys.llama(tied=True).bfloat16(), toys.lm_batch(4)
    start = copy.deepcopy(model).float()
    accelerator, model, optimizer = jobs.prepare(model, lr=1e-4, mixed_precision="bf16")
    for _ in range(2):
        accelerator.backward(model(**toys.mine(batch)).loss)
        optimizer.step()
        optimizer.zero_grad()
    return reference.expect_updates(model, reference.sgd(start, batch, steps=2, lr=1e-4), start)


CASES = [
    Case(
        small_updates,
        fails_with="updates differ",
        proven_on=("v5.6",),
        needs=FSDP2_ACCELERATE,
        not_with={"fp16": "the job sets bf16"},
    )
]
