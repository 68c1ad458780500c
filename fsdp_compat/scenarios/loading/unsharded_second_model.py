"""A teacher that was loaded RAM-efficiently, and is never sharded, gives every rank one process's logits."""

import copy

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import Case


def teacher() -> str:
    jobs.launch(1, cpu_ram_efficient_loading=True)
    alone, ids = toys.llama(tied=True).to(rig.device()), toys.tokens(2).to(rig.device())
    model = copy.deepcopy(tf.AutoModelForCausalLM.from_pretrained(jobs.on_disk(alone))).to(rig.device())
    for one in (alone, model):
        torch.nn.init.constant_(one.model.norm.weight, 2.0)  # the user's own values must last
    gap = (model(ids).logits - alone(ids).logits).abs().max()
    return rig.expect(gap < 1e-4, f"the teacher's logits are off by {gap:.1e}")


def converted() -> str:
    """The files hold another dtype, so the weights cannot simply stay mapped."""
    jobs.launch(1, cpu_ram_efficient_loading=True)
    stored, ids = toys.llama(), toys.tokens(2)
    folder = jobs.on_disk(stored.bfloat16())
    with jobs.alone():
        alone = tf.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)
    gap = (model(ids).logits - alone(ids).logits).abs().max()
    return rig.expect(gap < 1e-4, f"the teacher's logits are off by {gap:.1e}")


CASES = [
    Case(teacher, fails_with="wrong: .*logits", proven_on=("v5.17", "v5.0", "v4.57", "oldest")),
    Case(converted, fails_with="wrong: .*logits", proven_on=("v5.6", "v5.0")),
]
