"""Activation checkpointing leaves the gradients of a model with dropout as they are."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, PEFT, Case


def dropout(kind: str) -> str:
    jobs.launch(2, activation_checkpointing=True)
    if kind == "lora":
        model = toys.lora(toys.llama(use_cache=False), lora_dropout=0.3, init_lora_weights=False)
    else:
        model = toys.llama(use_cache=False, attention_dropout=0.3)
    batch = toys.lm_batch(2)  # the same rows and seed everywhere, and so the same masks
    torch.manual_seed(5)
    want = reference.sgd(model, batch, lr=1.0)
    accelerator, model, optimizer = jobs.prepare(model.train(), lr=1.0)
    rig.expect(any("Checkpoint" in type(module).__name__ for module in model.modules()), "nothing is checkpointed")
    torch.manual_seed(5)
    accelerator.backward(model(**toys.on_device(batch)).loss)
    optimizer.step()
    return reference.expect_weights(model, want)


DIFFER = "weights differ"
CASES = [
    Case(dropout, ("attention",), fails_with=DIFFER, proven_on=("latest", "v4.57", "v4.54"), needs=FSDP2_ACCELERATE),
    Case(dropout, ("lora",), fails_with=DIFFER, proven_on=("latest",), needs=FSDP2_ACCELERATE | PEFT),
]
