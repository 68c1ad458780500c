"""A second forward pass on the first one's cache gives one process's logits."""

from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecision
from transformers import DynamicCache

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import Case


def continued(route: str) -> str:
    rig.start()
    ids = toys.tokens(2).to(rig.device())

    @torch.set_grad_enabled(route == "outputs")
    def next_logits(model: Any) -> torch.Tensor:
        cache = model(input_ids=ids[:, :-1], past_key_values=DynamicCache(), use_cache=True).past_key_values
        return model(input_ids=ids[:, -1:], past_key_values=cache, use_cache=True).logits.detach()

    # A cast to float32 takes the inputs down the same path as any other, and rounds nothing.
    casts = MixedPrecision(param_dtype=torch.float32, cast_forward_inputs=True) if route == "inputs" else None
    got = next_logits(jobs.shard(1, toys.llama(), mixed_precision=casts))
    diff = (got - next_logits(toys.llama().to(rig.device()))).abs().max().item()
    return rig.expect(diff < 1e-5, f"logits of the next token differ by {diff:.1e}")


FAILS = "logits|IndexError"
CASES = [
    Case(continued, (route,), fails_with=FAILS, proven_on=("oldest",), also_without=("unhooked-outputs",))
    for route in ("outputs", "inputs")
]
