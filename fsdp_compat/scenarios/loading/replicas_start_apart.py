"""Replicas whose new head was drawn with their own seed train the first one's model, or are stopped before a step."""

import os
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import habits, jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def seeded(seed: int) -> Any:
    model = toys.llama(use_cache=False)
    torch.manual_seed(seed)
    torch.nn.init.normal_(model.lm_head.weight, std=0.02)
    return model


def step(model: Any, optimizer: Any) -> str:
    batch = toys.lm_batch(2 * rig.world())
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    return reference.expect_weights(model, reference.sgd(seeded(0), batch))


def prepared(fsdp: int) -> str:
    if fsdp == 1:
        jobs.launch(1, sharding_strategy="NO_SHARD", reshard_after_forward="NO_SHARD", sync_module_states=False)
    else:
        os.environ.update(
            ACCELERATE_USE_PARALLELISM_CONFIG="true",
            PARALLELISM_CONFIG_DP_REPLICATE_SIZE="2",
            PARALLELISM_CONFIG_DP_SHARD_SIZE="2",
        )
        jobs.launch(2)
    return step(*jobs.prepare(seeded(rig.rank() // fsdp))[1:])


def by_hand(fsdp: int, strategy: str) -> str:
    """One element differs, so only some ranks can see it."""
    rig.start()
    model = seeded(0)
    model.lm_head.weight.data[-1, -1] += 2 * rig.rank() >= rig.world()
    try:
        return step(*habits.sharded(fsdp, model, (strategy,)))
    except FsdpCompatError as error:
        return rig.expect("began with different weights" in str(error), f"refused: {error}")


WRONG, SENT = "wrong: .*weights", {"meta": "rank 0 sends all the weights"}
REPLICAS = FSDP2 | {"accelerate": Range("1.10")}
MESH = {"torch": Range("2.2")}
CASES = [
    Case(prepared, (1,), fails_with=WRONG, proven_on=("latest", "oldest"), not_with=SENT),
    Case(prepared, (2,), fails_with=WRONG, proven_on=("latest",), needs=REPLICAS, ranks=4, not_with=SENT),
    Case(by_hand, (1, "hybrid"), fails_with=WRONG, proven_on=("latest",), needs=MESH, ranks=4, not_with=SENT),
    Case(by_hand, (2, "hybrid"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2, ranks=4),
]
