"""A model with scalar parameters must train under FSDP1, and go on from a checkpoint as if it had not stopped."""

import copy
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, tricky
from fsdp_compat.scenarios.case import Case


def resume(layout: str, state_dict: str) -> str:
    def start() -> tuple[Any, Any]:
        model = jobs.shard(1, tricky.build("scalar"), tricky.Scaled, use_orig_params=layout == "nested")
        FSDP.set_state_dict_type(model, StateDictType[f"{state_dict.upper()}_STATE_DICT"])
        return model, torch.optim.AdamW(model.parameters(), **reference.ADAM)

    model, optimizer = start()
    tricky.train(model, optimizer)
    weights, moments = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
    model, optimizer = start()
    model.load_state_dict(copy.copy(weights))
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, moments))
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, reference.adam(tricky.build("scalar"), tricky.batch()))


NESTED = {"torch": Range("2.2")}  # torch 2.1 gathers this optimizer state in a way that gloo cannot
REFUSED = r"sc?alar parameters|output with shape \[\]|Differing optimizer state types"
CASES = [
    Case(resume, ("nested", "full"), fails_with=REFUSED, proven_on=("latest", "v4.57", "v4.45", "v4.44"), needs=NESTED),
    Case(resume, ("flat", "full"), fails_with=REFUSED, proven_on=("latest", "v4.44")),
    Case(resume, ("nested", "sharded"), fails_with=REFUSED, proven_on=("latest", "v4.57"), needs=NESTED),
]
