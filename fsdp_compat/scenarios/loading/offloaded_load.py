"""What is loaded into an offloaded, unsharded FSDP1 model before its first pass is what it trains."""

import functools
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, optimizing, reference, toys
from fsdp_compat.scenarios.case import Case


def _record_stream(unit: Any, *_: Any) -> None:
    """Another fault: torch 2.11 and earlier free the unit's copy on the card while kernels may still be reading it."""
    unit._flat_param.record_stream(getattr(torch, rig.device().type).current_stream())


def load_first() -> str:
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "cpu_offload": CPUOffload(True), "use_orig_params": True}
    model, alone = jobs.shard(1, toys.llama(use_cache=False), **options), toys.llama(use_cache=False)
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        unit.module.register_forward_pre_hook(functools.partial(_record_stream, unit))
    model.load_state_dict({name: value.mul_(0.5).clone() for name, value in alone.state_dict().items()})
    batch, alone = toys.lm_batch(2 * rig.world()), alone.to(rig.device())
    optimizing.train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), toys.on_device(batch))
    optimizing.train(model, torch.optim.SGD(model.parameters(), lr=0.1), toys.mine(batch))
    return reference.expect_weights(model, alone)


CASES = [Case(load_first, (), fails_with="wrong: .*weights differ", proven_on=("latest", "v4.57"), needs_device=True)]
