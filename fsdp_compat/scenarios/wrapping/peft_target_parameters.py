"""LoRA on bare parameters, as used for fused experts, must train under FSDP1 as on one process."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import Case


def train(layout: str, *flags: str) -> str:
    jobs.launch(1, use_orig_params=layout == "nested", activation_checkpointing="checkpointing" in flags)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.up_proj.weight"]}
    model, batch = toys.lora(toys.llama(use_cache=False), **targets), toys.lm_batch(4)
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch)
    trainer.train()
    return tricky.expect_sharded_and_right(trainer.model_wrapped, want, blocks=2)


NEEDS = {"peft": Range("0.17")}
CASES = [
    Case(train, ("nested",), fails_with="AssertionError", proven_on=("latest", "v4.57"), needs=NEEDS),
    Case(train, ("flat", "checkpointing"), fails_with="does not have a parameter", proven_on=("latest",), needs=NEEDS),
]
