"""Fused AdamW under `ShardedGradScaler` skips, on every rank, the step in which some ranks' shards have overflowed."""

import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def overflow(*flags: str) -> str:
    rig.start()
    model, batch = toys.llama(layers=1, use_cache=False), toys.lm_batch(2 * rig.world())
    want = reference.adam(model, batch, steps=2)
    model = jobs.shard(1, model, use_orig_params="flat" not in flags)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **reference.ADAM)
    scaler = ShardedGradScaler(device=rig.device().type, init_scale=8)
    for step in range(3):
        scaler.scale(model(**toys.mine(batch)).loss).backward()
        if step == 1 and rig.rank() < rig.world() - 1:
            next(p.grad for p in model.parameters() if p.grad is not None)[0] = torch.inf
        if "unscales" in flags:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return reference.expect_weights(model, want)


NEEDS = {"torch": Range("2.4")}  # for the fused kernel on CPU
CASES = [
    Case(
        overflow,
        ("unscales",),
        fails_with="match the broadcast shape",
        proven_on=("latest", "v4.57"),
        needs=NEEDS,
        ranks=3,
    ),
    Case(overflow, ("flat",), fails_with="wrong: .*weights differ", proven_on=("latest", "v4.57"), needs=NEEDS),
]
