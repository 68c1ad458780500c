"""Under FSDP2's mixed precision, a block that is frozen in the first step trains in the second."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import dtype_jobs, jobs
from fsdp_compat.scenarios.case import FSDP2, Case


def thaw_first_block(model: Any, step: int) -> None:
    model[0].requires_grad_(step > 0)


def unfreezes() -> str:
    model = jobs.shard(2, dtype_jobs.gated(torch.float32), dtype_jobs.Gated, mp_policy=dtype_jobs.bf16_policy())
    x = dtype_jobs.rows(2 * rig.world(), 7)
    want = dtype_jobs.train(dtype_jobs.gated(torch.float32).to(rig.device()), x, thaw_first_block)
    dtype_jobs.train(model, x.chunk(rig.world())[rig.rank()], thaw_first_block)
    return dtype_jobs.expect_each_update(model, want, dtype_jobs.gated(torch.float32))


CASES = [Case(unfreezes, fails_with="attempting to assign a gradient", proven_on=("v5.6",), needs=FSDP2)]
