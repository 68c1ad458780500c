"""Replicas of one rank each train on the whole batch."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def replicas_of_one() -> str:
    rig.start()
    model, batch = toys.llama(), toys.lm_batch(2 * rig.world())
    want, own = reference.sgd(model, batch), [dist.new_group([rank]) for rank in range(rig.world())][rig.rank()]
    model = jobs.shard(1, model, process_group=(own, dist.group.WORLD), sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    model(**toys.mine(batch)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, want)


CASES = [Case(replicas_of_one, fails_with="wrong: .*weights", proven_on=("latest", "v4.57", "oldest"))]
