"""With RAM-efficient loading and another dtype, other ranks read no weight unless they use it before it is sharded."""

import copy
import resource
import sys

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def load(fsdp: int) -> str:
    jobs.launch(fsdp, cpu_ram_efficient_loading=True)
    stored, batch = toys.llama(tied=True, use_cache=False).bfloat16(), toys.lm_batch(2 * rig.world())
    folder = jobs.on_disk(stored)
    with jobs.alone():
        alone = tf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, teacher, copied = (tf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32) for _ in range(3))
    for one in (teacher, copy.deepcopy(copied)):
        rig.expect(torch.equal(one(**batch).logits, alone(**batch).logits), "a model that is run unsharded differs")
    trainer = jobs.trainer(model, batch)
    with torch._C.DisableTorchFunctionSubclass():
        rig.expect(not rig.rank() or not model.lm_head.weight.any(), "it has read the weights")
    trainer.train()
    return reference.expect_weights(trainer.model, reference.adam(alone, batch))


def peak() -> str:
    def most_held() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    jobs.launch(1, cpu_ram_efficient_loading=True)
    tf.LlamaForCausalLM.from_pretrained(jobs.on_disk(toys.llama()))  # for its imports
    folder = jobs.on_disk(None if rig.rank() else toys.llama(width=1024).bfloat16())
    before = most_held()
    model = tf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    share = (most_held() - before) / (4 * model.num_parameters())
    rig.expect(all(weight.dtype == torch.float32 for weight in model.parameters()), "a weight has the file's dtype")
    return rig.expect(not rig.rank() or share < 0.3, f"loading has held {share:.2f} of the model")


NEEDS = {"transformers": Range("5.1")}
CASES = [
    *(Case(load, (fsdp,), fails_with="wrong: .*has read", proven_on=("latest",), needs=NEEDS) for fsdp in (1, 2)),
    Case(peak, fails_with="wrong: .*has held", proven_on=("latest", "v5.17", "v5.6"), needs=NEEDS),
]
