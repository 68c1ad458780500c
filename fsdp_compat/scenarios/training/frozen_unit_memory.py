"""LoRA on an encoder-decoder keeps a few blocks gathered under FSDP1, and gets one process's weights."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import PEFT, Case
from fsdp_compat.scenarios.gauges import peak_gathered_share


def lora_t5(*flags: str) -> str:
    from peft.utils.other import fsdp_auto_wrap_policy

    model = toys.lora(toys.t5(layers=10), r=1, task_type=None, target_modules=["wo"], init_lora_weights=False)
    batch = {"input_ids": toys.tokens(2), "labels": toys.tokens(2, seed=2)}
    if "trainer" in flags:
        jobs.launch(1, use_orig_params=False)
    else:
        rig.start()
    want = reference.sgd(model, batch)
    if "trainer" in flags:
        options: dict[str, Any] = {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
        }
        trainer = jobs.trainer(model, batch, max_steps=1, optim="sgd", learning_rate=0.1, **options)
        share, model = peak_gathered_share(trainer.train), trainer.model_wrapped
    else:
        model = jobs.shard(1, model, auto_wrap_policy=fsdp_auto_wrap_policy(model))
        share = peak_gathered_share(lambda: model(**toys.mine(batch)).loss.backward())
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    figure = rig.expect(share <= 0.15, f"{share:.0%} of the weights gathered at peak")
    reference.expect_weights(model, want)
    return figure


CASES = [
    Case(lora_t5, fails_with="gathered at peak", proven_on=("latest", "v4.44"), needs=PEFT),
    Case(lora_t5, ("trainer",), fails_with="gathered at peak", proven_on=("v5.17", "v4.57"), needs=PEFT),
]
