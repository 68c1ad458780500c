"""With activation checkpointing and use_cache=True, a step and the cache that it returns are one process's."""

import copy
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def padded_step(fsdp: int, *flags: str) -> str:
    jobs.launch(fsdp, activation_checkpointing=True)
    alone, batch = toys.llama().to(rig.device()), toys.on_device(toys.lm_batch(2))
    accelerator, model, optimizer = jobs.prepare(copy.deepcopy(alone))
    past = 3 if "prefilled" in flags else 0
    mask = torch.ones(2, past + 12, dtype=torch.long, device=rig.device())
    mask[:, -1] = 0

    def run(model: Any, backward: Any) -> int:
        with torch.no_grad():
            cache = alone(batch["input_ids"][:, :past]).past_key_values if past else None
        out = model(**batch, attention_mask=mask, past_key_values=cache)
        backward(out.loss)
        cache = out.past_key_values
        return cache[0][0].shape[-2] if isinstance(cache, tuple) else cache.get_seq_length()

    got, want = run(model, accelerator.backward), run(alone, torch.Tensor.backward)
    rig.expect(got == want, f"the cache holds {got} tokens, not {want}")
    optimizer.step()
    torch.optim.SGD(alone.parameters(), lr=0.1).step()
    return reference.expect_weights(model, alone)


DOUBLED = "must match|different metadata|the cache holds"
RETURNS_CACHE = {"transformers": Range("4.45")}  # while training
CASES = [
    Case(padded_step, (1,), fails_with=DOUBLED, proven_on=("latest", "v4.57", "v4.45"), needs=RETURNS_CACHE),
    Case(padded_step, (2,), fails_with=DOUBLED, proven_on=("latest",), needs=FSDP2_ACCELERATE),
    Case(
        padded_step,
        (2, "prefilled"),
        fails_with=DOUBLED,
        proven_on=("latest", "v4.57"),
        needs=FSDP2_ACCELERATE,
        not_with={"fp16": "the job hands over a cache in fp32"},
    ),
]
