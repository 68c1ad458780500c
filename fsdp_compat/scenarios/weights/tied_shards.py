"""Layers that are tied after `fully_shard` train as one, though their rows do not divide by the ranks."""

from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, small_models
from fsdp_compat.scenarios.case import FSDP2, Case


def tied_late(*flags: str) -> str:
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 11), nn.Tanh(), nn.Linear(11, 8)) for _ in range(3)))

    def tie() -> None:
        for block in model[1:]:
            block[0].weight = model[0][0].weight

    def wrap(model: Any) -> None:
        for block in model[1:]:  # as `init_empty_weights` leaves it
            block[0].weight = nn.Parameter(block[0].weight.detach().clone())
        small_models.shard(*([] if "one-unit" in flags else model), model)
        tie()
        if "loaded" in flags:
            model.to(rig.device()).load_state_dict(model.state_dict())

    tie()
    return small_models.expect_same_training(
        model, wrap, lambda model: torch.optim.AdamW(model.parameters(), **reference.ADAM)
    )


MAIN = ("latest", "v4.57")
CASES = [
    Case(tied_late, fails_with="weights differ", proven_on=MAIN, needs=FSDP2),
    Case(tied_late, ("one-unit", "loaded"), fails_with="weights differ", proven_on=MAIN, needs=FSDP2, ranks=3),
]
