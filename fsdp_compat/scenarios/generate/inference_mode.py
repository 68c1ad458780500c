"""Evaluating under torch.inference_mode(), even before the first step, must leave training as it was."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import sampling, toys
from fsdp_compat.scenarios.case import BF16, FSDP2, Case


def evaluate_between(fsdp: int, variant: str) -> str:
    def evaluate(model: Any) -> None:
        with torch.inference_mode():
            model.eval()(**toys.mine(toys.lm_batch(4)))
        model.train()

    rig.start()
    options = {"flat": {}, "nested": {"use_orig_params": True}}.get(variant)
    return sampling.expect_training_unchanged(fsdp, evaluate, **sampling.bf16(fsdp) if options is None else options)


FAULT = "[Ii]nference|`grad_fn` is needed"  # an inference tensor has none
CASES = [
    Case(evaluate_between, (1, "nested"), fails_with=FAULT, proven_on=("latest", "v4.57", "oldest")),
    Case(evaluate_between, (1, "bf16"), fails_with=FAULT, proven_on=("latest", "v4.44"), needs=BF16),
    Case(evaluate_between, (2, "bf16"), fails_with=FAULT, proven_on=("latest", "v4.57"), needs=FSDP2),
]
