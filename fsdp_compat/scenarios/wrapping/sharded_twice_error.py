"""Two units that hold one submodule are refused with its parameter's name, and the error's way out works."""

from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import small_models
from fsdp_compat.scenarios.case import FSDP2, Case


def _branches() -> Any:
    torch.manual_seed(0)
    common = nn.Linear(8, 8)
    return nn.Sequential(nn.Sequential(nn.Linear(8, 8), common), nn.Sequential(common, nn.Linear(8, 4)))


def shared_submodule() -> str:
    rig.start()
    small_models.expect_same_training(_branches(), lambda model: small_models.shard(model[0][1], *model, model))
    try:
        small_models.shard(*_branches())
    except FsdpCompatError as error:
        return rig.expect("Linear.weight is already a shard" in str(error), f"refused: {error}")
    return rig.expect(False, "one submodule was sharded twice")


FAILS = "Invariant encountered|requires named DeviceMesh"
CASES = [Case(shared_submodule, fails_with=FAILS, proven_on=("latest", "v4.57"), needs=FSDP2)]
