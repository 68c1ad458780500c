"""A forward pass inside summon_full_params must be right, keep the weights, and let an edit through."""

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from fsdp_compat.scenarios.case import BF16, Case


def forward_and_edit(layout: str, precision: str) -> str:
    rig.start()
    alone, batch = sampling.build("llama"), toys.on_device(toys.lm_batch(2))
    options = sampling.bf16(1) if precision == "bf16" else {}
    model = jobs.shard(1, sampling.build("llama"), use_orig_params=layout == "nested", **options)
    losses = []
    with FSDP.summon_full_params(model):
        for each in (alone, model):
            with torch.no_grad():
                each.model.layers[0].mlp.up_proj.weight.mul_(30)
                losses.append(each(**batch).loss.item())
                each.lm_head.weight.add_(0.01)
            each(**batch)
    reference.expect_weights(model, alone, tolerance=1e-9)
    gap = abs(losses[0] - losses[1])
    rig.expect(gap < (5e-3 if options else 1e-6), f"the loss differs from one process by {gap:.1e}")
    if options:
        return "the weights hold the edits and nothing else"
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, reference.sgd(alone, batch))


def read_only() -> str:
    """Under mixed precision, even a read-only summon leaves a copy that a later save takes for the weights."""

    def evaluate(model: Any) -> None:
        with FSDP.summon_full_params(model, writeback=False):
            model(**toys.mine(toys.lm_batch(4)))

    rig.start()
    return sampling.expect_training_unchanged(1, evaluate, use_orig_params=True, **sampling.bf16(1))


RESHARDED = "weights differ|Expects tensor to be unsharded|Expects storage to be allocated"
CASES = [
    Case(forward_and_edit, ("nested", "fp32"), fails_with=RESHARDED, proven_on=("latest", "v4.57", "oldest")),
    Case(forward_and_edit, ("flat", "fp32"), fails_with=RESHARDED, proven_on=("latest", "v4.44")),
    Case(forward_and_edit, ("nested", "bf16"), fails_with=RESHARDED, proven_on=("latest",), ranks=3),
    Case(
        read_only,
        fails_with="differ from an undisturbed run",
        proven_on=("latest", "v4.45"),
        needs=BF16,
        also_without=("stale-after-eval", "stale-after-step"),
    ),
]
