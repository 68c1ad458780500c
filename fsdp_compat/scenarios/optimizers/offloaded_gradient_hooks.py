"""A step from each offloaded parameter's hook must give one process's weights."""

from typing import Any

import torch
from torch.distributed import fsdp as torch_fsdp

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


@torch.no_grad()
def step(parameter: Any) -> None:
    parameter.sub_(parameter.grad, alpha=0.1)
    parameter.grad = None


def steps_in_backward() -> str:
    rig.start()
    batch = toys.lm_batch(2 * rig.world())
    want = reference.sgd(toys.llama(), batch, steps=2)
    model = jobs.shard(2, toys.llama(use_cache=False), offload_policy=torch_fsdp.CPUOffloadPolicy())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        model(**toys.mine(batch)).loss.backward()
    return reference.expect_weights(model, want)


TOO_EARLY = "sim: race|weights differ"
CASES = [Case(steps_in_backward, fails_with=TOO_EARLY, proven_on=("v4.57",), needs=FSDP2, needs_device=True)]
