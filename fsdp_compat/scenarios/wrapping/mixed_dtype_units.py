"""An FSDP2 unit trains fp32 weights next to bf16 ones, frozen or not."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import dtype_jobs, jobs
from fsdp_compat.scenarios.adapters import lora_on_bf16
from fsdp_compat.scenarios.case import FSDP2, PEFT, Case


def both_train() -> str:
    model = jobs.shard(2, dtype_jobs.gated(torch.bfloat16), dtype_jobs.Gated)
    x = dtype_jobs.rows(2 * rig.world(), 7)
    want = dtype_jobs.train(dtype_jobs.gated(torch.bfloat16).to(rig.device()), x)
    dtype_jobs.train(model, x.chunk(rig.world())[rig.rank()])
    return dtype_jobs.expect_each_update(model, want, dtype_jobs.gated(torch.bfloat16))


CASES = [
    Case(both_train, fails_with="uniform original", proven_on=("latest", "v4.57", "v4.45"), needs=FSDP2),
    Case(lora_on_bf16, ("raw",), fails_with="uniform original", proven_on=("v4.57", "v4.45"), needs=FSDP2 | PEFT),
]
