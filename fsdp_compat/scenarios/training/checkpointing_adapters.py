"""LoRA with flat parameters, activation checkpointing and bf16 must train as on one process, across a save."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import Case

FLAGS = "lora+flat+checkpointing+bf16"


def train() -> str:
    saving.launch(1, FLAGS)
    trainer = saving.trainer(FLAGS, save_strategy="steps", save_steps=2)
    trainer.train()
    want = reference.adam(saving.build(FLAGS), saving.batch(FLAGS))
    return reference.expect_weights(trainer.model_wrapped, want, tolerance=1e-2)  # a weight moves by 4e-2


CASES = [Case(train, fails_with="different metadata", proven_on=("latest", "v4.57"), needs={"peft": Range("0.15")})]
