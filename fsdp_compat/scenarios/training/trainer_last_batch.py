"""Trainer with accumulation ends where one process ends with the whole batch."""

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, plain_trainer, reference, toys
from fsdp_compat.scenarios.case import Case


def accumulate() -> str:
    jobs.launch(1)
    return plain_trainer.expect_as_alone(per_device_train_batch_size=1, gradient_accumulation_steps=2)


def short_epoch() -> str:
    """These releases divide each of the epoch's two batches by the four that were planned."""
    jobs.launch(1)
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    want = reference.sgd(model, batch, steps=4, lr=0.1 * 2 / 4)
    trainer = jobs.trainer(
        model, batch, per_device_train_batch_size=1, gradient_accumulation_steps=4, optim="sgd", learning_rate=0.1
    )
    trainer.train()
    return reference.expect_weights(trainer.model, want)


CASES = [
    Case(accumulate, fails_with="size of tensor", proven_on=("v4.46",)),
    Case(short_epoch, fails_with="size of tensor", proven_on=("v4.44",), needs={"transformers": Range(fixed="4.46")}),
]
