"""Under Trainer and FSDP1, the frozen weights of a peft model must be sharded by block, or as the user asked."""

from torch import nn

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import PEFT, Case


def lora(situation: str) -> str:
    jobs.launch(1, **({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000} if situation == "size" else {}))
    base = tricky.build("tied-head")
    if situation != "plain":
        base._no_split_modules = ["Block"] if situation == "size" else ["Block", "AudioLayer"]
    model = toys.lora(base, task_type=None, target_modules=["up"])
    want = reference.adam(model, tricky.batch())
    trainer = jobs.trainer(model, tricky.batch(), remove_unused_columns=False)
    trainer.train()
    picked = [getattr(layer, "module", layer).down if situation == "size" else layer for layer in base.layers]
    kind = nn.Linear if situation == "size" else tricky.Block
    rig.expect(all(map(units.is_fsdp1, picked)), f"not every {kind.__name__} is a unit")
    return reference.expect_weights(trainer.model_wrapped, want)


CASES = [
    Case(lora, ("plain",), fails_with="not every Block|Could not find", proven_on=("latest", "oldest"), needs=PEFT),
    Case(lora, ("absent-class",), fails_with="Could not find", proven_on=("latest",), needs=PEFT),
    Case(lora, ("size",), fails_with="not every Linear", proven_on=("latest",), needs=PEFT),
]
