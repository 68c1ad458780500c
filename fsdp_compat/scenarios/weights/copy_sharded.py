"""A moving average and a deep copy of a sharded model compute what they do on one process."""

import copy
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from fsdp_compat import rig
from fsdp_compat.scenarios import habits, qlora, toys
from fsdp_compat.scenarios.case import BF16, FSDP2, FSDP2_ACCELERATE, Case


def _averaged(model: Any, optimizer: Any, average: Any, rows: toys.Batch) -> torch.Tensor:
    seen = []
    for _ in range(3):
        model(**rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        with torch.no_grad():
            seen.append(average(toys.tokens(2, seed=5).to(rig.device())).logits.float())
    return torch.stack(seen)


def average(fsdp: int, when: str, *flags: str) -> str:
    habits.start(fsdp, flags)
    model, batch = toys.llama(use_cache=False, tied=True).to(rig.device()), toys.lm_batch(2 * rig.world())
    model = toys.lora(model, init_lora_weights=False) if "lora" in flags else model

    def average_of(model: Any) -> Any:
        return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

    alone, early = copy.deepcopy(model), average_of(model)
    want = _averaged(alone, torch.optim.SGD(alone.parameters(), lr=0.1), average_of(alone), toys.on_device(batch))
    model, optimizer = habits.sharded(fsdp, model, flags)
    made = early if when == "before" else average_of(model)
    rig.expect(when == "before" or qlora.held_bytes(made.module) == qlora.held_bytes(model), "the copy is not sharded")
    gap = (_averaged(model, optimizer, made, toys.mine(batch)) - want).abs().max()
    return rig.expect(gap < (0.02 if "bf16" in flags else 1e-4), f"the average's logits are off by {gap:.1e}")


NO_COPY, MAIN = "cannot pickle|does not support deepcopy|is a view and its base|graph leaves", ("latest", "v4.57")
CASES = [
    Case(average, (1, "after"), fails_with=NO_COPY, proven_on=(*MAIN, "oldest"), ranks=3),
    Case(average, (1, "after", "flat", "bf16", "zero2"), fails_with=NO_COPY, proven_on=("latest",), needs=BF16),
    Case(average, (1, "after", "accelerate", "lora"), fails_with=NO_COPY, proven_on=("latest",)),
    Case(average, (1, "before", "flat"), fails_with="size of tensor", proven_on=(*MAIN, "oldest")),
    Case(average, (2, "after", "accelerate"), fails_with=NO_COPY, proven_on=MAIN, needs=FSDP2_ACCELERATE, ranks=3),
    Case(average, (2, "before"), fails_with="got mixed", proven_on=MAIN, needs=FSDP2),
]
