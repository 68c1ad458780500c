"""Clamping the gradients through accelerate does what it does on one process."""

import copy

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def clamp() -> str:
    jobs.launch(1)
    model, batch = toys.llama(), toys.lm_batch(2 * rig.world())
    alone = copy.deepcopy(model).to(rig.device())
    alone(**toys.on_device(batch)).loss.backward()
    torch.nn.utils.clip_grad_value_(alone.parameters(), 0.01)
    torch.optim.SGD(alone.parameters(), lr=1.0).step()
    accelerator, model, optimizer = jobs.prepare(model, lr=1.0)
    accelerator.backward(model(**toys.mine(batch)).loss)
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    return reference.expect_weights(model, alone)


CASES = [Case(clamp, fails_with="do not support `clip_grad_value_`", proven_on=("latest", "v4.57", "oldest"))]
