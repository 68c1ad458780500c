"""An evaluation that fails inside a layer on every rank, at any stage of a step, must leave training as it was."""

import contextlib
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import sampling, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def caught(fsdp: int) -> str:
    def fail(*_: Any) -> None:
        raise MemoryError

    def evaluate(model: Any) -> None:
        with model.model.layers[1].mlp.register_forward_hook(fail), torch.no_grad(), contextlib.suppress(MemoryError):
            model(**toys.mine(toys.lm_batch(4)))

    rig.start()
    return sampling.expect_training_unchanged(fsdp, evaluate, **sampling.bf16(2) if fsdp == 2 else {})


CASES = [
    Case(caught, (2,), fails_with="differ from an undisturbed run", proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(caught, (1,), fails_with="expected to be in states", proven_on=("latest", "oldest")),
]
