"""An optimizer that multiplies one unreduced matrix by several numbers, as Muon does, takes one process's steps."""

from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def expect_own_update(direction: Callable[[Any], Any]) -> str:
    """Take two steps under FSDP2 and on one process, along what `direction` makes of each gradient."""
    rig.start()
    batch, alone = toys.lm_batch(2 * rig.world()), toys.llama(layers=1, use_cache=False).to(rig.device())
    model = jobs.shard(2, toys.llama(layers=1, use_cache=False))
    for net, rows in ((alone, toys.on_device(batch)), (model, toys.mine(batch))):
        for _ in range(2):
            net(**rows).loss.backward()
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter.sub_(direction(parameter.grad), alpha=0.05)
            net.zero_grad()
    return reference.expect_weights(model, alone)


def orthogonal(gradient: Any) -> Any:
    if gradient.dim() < 2:
        return gradient
    columns = gradient / gradient.norm()
    for _ in range(3):
        gram = columns.T @ columns
        columns = 1.875 * columns - columns @ (1.25 * gram - (0.375 * gram) @ gram)
    return columns


def rotated_update() -> str:
    return expect_own_update(orthogonal)


def capped(gradient: Any) -> Any:
    return gradient * gradient.norm().clamp(min=1e-3) / gradient.norm().clamp(min=0.5)


def capped_update() -> str:
    return expect_own_update(capped)


CASES = [
    Case(job, fails_with="wrong: .*weights differ", proven_on=("v4.57",), needs=FSDP2, ranks=ranks)
    for job, ranks in ((rotated_update, 2), (capped_update, 3))
]
