"""A layer trains, rests while a new optimizer loads the state, and trains again as if there had been no load."""

import copy
from typing import Any

import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, small_models
from fsdp_compat.scenarios.case import FSDP2, Case

FORMS: dict[str, dict[str, Any]] = {
    "sharded": {},
    "flattened": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "broadcast_from_rank0": True},
}


def reloaded(model: Any, optimizer: Any, form: str) -> Any:
    from torch.distributed.checkpoint import state_dict as dcp

    options = dcp.StateDictOptions(**FORMS[form])
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer, options=options))
    fresh = torch.optim.AdamW(model.parameters(), **reference.ADAM)
    dcp.set_optimizer_state_dict(model, fresh, {} if form == "broadcast" and rig.rank() else saved, options=options)
    return fresh


def _trained(fsdp: int | None, form: str) -> Any:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 4), nn.Linear(4, 4).requires_grad_(False)).to(rig.device())
    resting = model[1]
    if fsdp:
        model = jobs.shard(fsdp, model, nn.Linear, **({"use_orig_params": True} if fsdp == 1 else {}))
    optimizer = torch.optim.AdamW(model.parameters(), **reference.ADAM)
    small_models.train(model, optimizer, range(2), bool(fsdp))
    resting.requires_grad_(False)
    if fsdp:
        optimizer = reloaded(model, optimizer, form)
    small_models.train(model, optimizer, range(2, 3), bool(fsdp))
    resting.requires_grad_(True)
    small_models.train(model, optimizer, range(3, 5), bool(fsdp))
    return model


def rests(fsdp: int, form: str) -> str:
    rig.start()
    return reference.expect_weights(_trained(fsdp, form), _trained(None, form))


CASES = [
    Case(rests, args, fails_with="weights differ", proven_on=("latest", "v4.57"), needs=FSDP2)
    for args in [*((2, form) for form in FORMS), (1, "sharded"), (1, "full")]
]
