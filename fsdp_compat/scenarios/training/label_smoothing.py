"""With label smoothing, Trainer must train a causal model on the next token, as on one process."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def smoothed(fsdp: int) -> str:
    jobs.launch(fsdp)
    alone, batch = toys.llama().to(rig.device()), toys.lm_batch(2 * rig.world())
    ids, labels = toys.on_device(batch).values()
    logits = alone(ids).logits[:, :-1].transpose(1, 2)
    torch.nn.functional.cross_entropy(logits, labels[:, 1:], label_smoothing=0.1).backward()
    torch.optim.SGD(alone.parameters(), lr=0.1).step()
    trainer = jobs.trainer(toys.llama(), batch, label_smoothing_factor=0.1, optim="sgd", learning_rate=0.1, max_steps=1)
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, alone)


CASES = [Case(smoothed, (2,), fails_with="weights differ", proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER)]
