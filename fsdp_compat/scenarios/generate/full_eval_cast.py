"""With bf16_full_eval, evaluating must give one process's loss, and leave trained weights as they are."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import BF16, FSDP2_TRAINER, Case


def evaluate(fsdp: int, when: str) -> str:
    jobs.launch(fsdp)
    batch = toys.lm_batch(2 * rig.world())
    trainer = jobs.trainer(toys.llama(use_cache=False), batch, bf16_full_eval=True)
    if when == "trained":
        alone = reference.adam(toys.llama(), batch)
        trainer.train()
    else:
        alone = toys.llama().to(rig.device(), torch.bfloat16)
    loss, want = trainer.evaluate()["eval_loss"], alone(**toys.on_device(batch)).loss.item()
    rig.expect(abs(loss - want) < 0.05, f"the loss is {loss}, and {want} on one process")
    return reference.expect_weights(trainer.model, alone)


FAILS = "tensors with different dtypes|out tensor to have dtype"
CASES = [
    Case(evaluate, (1, "trained"), fails_with=FAILS, proven_on=("latest", "v4.57"), needs=BF16),
    Case(evaluate, (2, "trained"), fails_with=FAILS, proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER),
]
