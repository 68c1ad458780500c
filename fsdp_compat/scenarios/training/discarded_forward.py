"""Under FSDP1's mixed precision, a step is one process's whatever forward passes were discarded before it."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use
from fsdp_compat.scenarios.case import BF16, Case


def skip_a_batch(passes: int, *flags: str) -> str:
    """Each step discards one forward pass, and takes the mean loss of some more."""
    rig.start()
    model, batch = toys.llama(), toys.lm_batch(2)
    want = reference.sgd(model, batch, steps=2)
    model = jobs.shard(1, model, **uneven_use.options(1, ("bf16", *flags)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        losses = [model(**toys.mine(batch)).loss for _ in range(1 + passes)]
        torch.stack(losses[1:]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return reference.expect_weights(model, want, tolerance=2e-3)


CASES = [
    Case(skip_a_batch, (1,), fails_with="weights differ", proven_on=("latest", "v4.44"), needs=BF16),
    Case(
        skip_a_batch, (2, "zero2", "flat"), fails_with="must match the size", proven_on=("latest", "v4.57"), needs=BF16
    ),
]
