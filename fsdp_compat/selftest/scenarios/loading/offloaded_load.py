"""What is loaded into an offloaded, unsharded FSDP1 model before its first pass is what it trains."""

import torch
from torch.distributed.fsdp import CPUOffload, ShardingStrategy

from fsdp_compat.selftest import rig
from fsdp_compat.selftest.scenarios import jobs, optimizing, reference, toys
from fsdp_compat.selftest.scenarios.case import Case


def load_first() -> str:
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "cpu_offload": CPUOffload(True), "use_orig_params": True}
    model, alone = jobs.shard(1, toys.llama(use_cache=False), **options), toys.llama(use_cache=False)
    model.load_state_dict({name: value.mul_(0.5).clone() for name, value in alone.state_dict().items()})
    batch, alone = toys.lm_batch(2 * rig.world()), alone.to(rig.device())
    optimizing.train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), toys.on_device(batch))
    optimizing.train(model, torch.optim.SGD(model.parameters(), lr=0.1), toys.mine(batch))
    return reference.expect_weights(model, alone)


CASES = [Case(load_first, (), fails_with="wrong: .*weights differ", proven_on=("latest", "v4.57"), needs_device=True)]
