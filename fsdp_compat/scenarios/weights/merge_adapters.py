"""Merging and unmerging an adapter does to the shards what it does to one process's weights."""

import copy
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, qlora, reference, toys
from fsdp_compat.scenarios.case import PEFT, Case


def _use(model: Any, batch: toys.Batch, probe: toys.Batch) -> torch.Tensor:
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    seen = []
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen.append(model(**probe).logits)
            model.merge_adapter()
            seen.append(model(**probe).logits)
            with model.disable_adapter():
                seen.append(model(**probe).logits)
    return torch.stack(seen)


def merge_between_steps(*flags: str) -> str:
    jobs.launch(1, use_orig_params="flat" not in flags)
    options = {"use_dora": "dora" in flags, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
    model, batch = toys.lora(toys.llama(use_cache=False), **options), toys.lm_batch(2 * rig.world())
    alone = copy.deepcopy(model).to(rig.device())
    want = _use(alone, toys.on_device(batch), toys.on_device(batch))
    _, model, _ = jobs.prepare(model)
    gap = (_use(model, toys.mine(batch), toys.on_device(batch)) - want).abs().max()
    rig.expect(gap < 1e-2, f"logits differ from one process by {gap:.1e}")
    model.merge_and_unload()
    return reference.expect_weights(
        model, {f"base_model.model.{k}": v for k, v in reference.weights(alone.merge_and_unload()).items()}
    )


SLICES = "wrong: .*logits|inconsistent tensor size|size of tensor|out of range|invalid for input of size|not allocated"
DORA = {"peft": Range("0.12")}  # before, its forward pass refuses FSDP1's views
CASES = [
    Case(merge_between_steps, fails_with=SLICES, proven_on=("latest", "v4.57", "oldest"), needs=PEFT),
    Case(merge_between_steps, ("flat", "dora"), fails_with=SLICES, proven_on=("latest",), needs=DORA, ranks=3),
    *(
        Case(qlora.job, (*args, "merge"), fails_with=fails_with, proven_on=("clients",), needs=qlora.NEEDS)
        for args, fails_with in [
            ((1, "uint8", "bias"), "already exists"),
            ((2, "float32", "nested"), "no attribute 'quant_state'"),
            ((2, "int8"), "DTensor|sharding strategy"),
        ]
    ),
]
