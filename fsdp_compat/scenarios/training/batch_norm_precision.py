"""Under a hand-written FSDP2 policy, a model with BatchNorm trains and keeps its statistics as on one process."""

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import dtype_jobs, jobs
from fsdp_compat.scenarios.case import FSDP2, Case


def convolutions() -> nn.Sequential:
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 4, 1)
    return nn.Sequential(*layers)


def own_policy() -> str:
    model, x = jobs.shard(2, convolutions(), mp_policy=dtype_jobs.bf16_policy()), dtype_jobs.rows(4, 4, 8)
    want = dtype_jobs.train(convolutions().to(rig.device()), x)
    dtype_jobs.train(model, x)
    drift = (model[1].running_var - want[1].running_var).abs().max()
    rig.expect(drift < 2e-3, f"the running variance is off by {drift:.0e}")
    return dtype_jobs.expect_each_update(model, want, convolutions())


CASES = [
    Case(own_policy, fails_with="expected scalar type|to have type", proven_on=("latest", "v4.57"), needs=FSDP2),
]
