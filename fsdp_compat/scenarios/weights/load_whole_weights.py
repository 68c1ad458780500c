"""Weights that are loaded into a sharded model, after a pass or not, are the ones that training goes on from."""

import copy
from typing import Any

from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import habits, toys
from fsdp_compat.scenarios.case import FSDP2, PEFT, Case


def restore(fsdp: int, kind: str, *flags: str) -> str:
    if kind == "adapter":
        import peft

    habits.start(fsdp, flags)
    model = toys.llama(use_cache=False, tied=kind != "adapter")
    model = toys.lora(model, init_lora_weights=False, modules_to_save=["lm_head"]) if kind == "adapter" else model
    earlier = copy.deepcopy(peft.get_peft_model_state_dict(model) if kind == "adapter" else model.state_dict())

    def step(model: Any, rows: toys.Batch, number: int) -> None:
        if number == 2:
            model(**rows)
            if kind == "adapter":
                peft.set_peft_model_state_dict(model, dict(earlier))
            else:
                units.inner(model).load_state_dict(earlier)
        model(**rows).loss.backward()

    return habits.expect_as_alone(fsdp, model, step, flags)


MAIN = ("latest", "v4.57")
CASES = [
    Case(restore, (1, "whole"), fails_with="size mismatch|loading state_dict", proven_on=(*MAIN, "oldest"), ranks=3),
    Case(
        restore, (1, "adapter", "accelerate"), fails_with="wrong: .*weights|KeyError", proven_on=("latest",), needs=PEFT
    ),
    Case(restore, (2, "whole"), fails_with="While copying", proven_on=MAIN, needs=FSDP2, ranks=3),
]
