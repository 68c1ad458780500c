"""A job that shards only the blocks must stop and name the embeddings, unless it averages their gradients itself."""

from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def train(fsdp: int, averages: bool) -> str:
    model, batch = toys.llama(use_cache=False).to(rig.device()), toys.lm_batch(2 * rig.world())
    want = reference.sgd(model, batch, steps=3)
    outside: list[Any] = [model.model.embed_tokens.weight, model.model.norm.weight, model.lm_head.weight]
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = jobs.shard(fsdp, block)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(3):
        model(**toys.mine(batch)).loss.backward()
        if averages:
            for parameter in outside:
                dist.all_reduce(parameter.grad.div_(rig.world()))
        optimizer.step()
        optimizer.zero_grad()
    return reference.expect_weights(model, want)


def blocks_only(fsdp: int) -> str:
    rig.start()
    train(fsdp, averages=True)
    try:
        return train(fsdp, averages=False)
    except FsdpCompatError as error:
        return rig.expect("model.embed_tokens.weight lies in no" in str(error), f"refused: {error}")


DIFFER = "wrong: .*weights differ"
CASES = [
    Case(blocks_only, (2,), fails_with=DIFFER, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(blocks_only, (1,), fails_with=DIFFER, proven_on=("latest",), ranks=3),
]
