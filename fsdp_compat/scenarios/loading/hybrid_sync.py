"""Two replicas of two shards: both must start from rank 0's parameters and buffers."""

import dataclasses

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, meta_init
from fsdp_compat.scenarios.case import Case


def only_rank_zero_is_loaded(name: str) -> str:
    rig.start()
    model = meta_init.build(name)
    with torch.no_grad():
        if rig.rank():
            for tensor in [*model.parameters(), *model.buffers()]:
                tensor.fill_(float("nan"))
    model = jobs.shard(1, model, sync_module_states=True, **meta_init.two_by_two())
    return meta_init.expect_tied_training(model, name)


CASES = [
    Case(only_rank_zero_is_loaded, ("llama",), fails_with="weights differ", proven_on=("v4.57", "oldest"), ranks=4),
    Case(only_rank_zero_is_loaded, ("tangle",), fails_with="weights differ", proven_on=("v4.44",), ranks=4),
]
# replicas-start-apart would stop the job at its first step.
CASES = [dataclasses.replace(case, also_without=(*case.also_without, "replicas-start-apart")) for case in CASES]
