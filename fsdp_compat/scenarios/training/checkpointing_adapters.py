"""LoRA with flat parameters, activation checkpointing and bf16 must train as on one process, across a save."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import Case

FLAGS = "lora+flat+checkpointing+bf16"


def train() -> str:
    saving.launch(1, FLAGS)
    trainer = saving.trainer(FLAGS, optim="sgd", learning_rate=0.1, save_strategy="steps", save_steps=2)
    trainer.train()
    start = saving.build(FLAGS)
    return reference.expect_updates(trainer.model_wrapped, reference.sgd(start, saving.batch(FLAGS), steps=4), start)


CASES = [Case(train, fails_with="different metadata", proven_on=("latest", "v4.57"), needs={"peft": Range("0.15")})]
