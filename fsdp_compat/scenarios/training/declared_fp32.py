"""Under FSDP2's mixed precision, a weight that its model declares fp32 is not rounded, and trains."""

import copy
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


class ExactNorms(tf.LlamaForCausalLM):
    """Its norms' output is fp32, which the next layer refuses."""

    _keep_in_fp32_modules_strict = ["input_layernorm"]


def exact_norms() -> Any:
    model = ExactNorms(toys.llama().config)
    model.load_state_dict(toys.llama().state_dict())
    model.model.layers[0].input_layernorm.weight.data += torch.arange(32) / 1e4  # bf16 rounds all of these to 1
    return model


def norm() -> str:
    jobs.launch(2)
    model, batch, seen = exact_norms(), toys.lm_batch(4), []
    start, layer = copy.deepcopy(model), model.model.layers[0].input_layernorm
    layer.register_forward_hook(lambda *_: seen.append(layer.weight.detach().cpu().clone()))
    accelerator, model, optimizer = jobs.prepare(model, mixed_precision="bf16")
    for _ in range(2):
        accelerator.backward(model(**toys.mine(batch)).loss)
        optimizer.step()
        optimizer.zero_grad()
    gap = (seen[0] - start.model.layers[0].input_layernorm.weight).abs().max()
    rig.expect(gap == 0, f"the norm's weights are rounded by {gap:.0e}")
    return reference.expect_updates(model, reference.sgd(start, batch, steps=2), start)


CASES = [
    Case(
        norm,
        fails_with="are rounded",
        proven_on=("latest", "v4.57"),
        needs=FSDP2_ACCELERATE | {"transformers": Range("4.53.0")},
        not_with={"fp16": "the job sets bf16"},
    )
]
