"""Replicas whose new head was drawn with their own seed train the first one's model."""

import torch

from fsdp_compat.selftest import rig
from fsdp_compat.selftest.scenarios import habits, reference, toys
from fsdp_compat.selftest.scenarios.case import FSDP2, Case


def own_seeds(fsdp: int, strategy: str, *flags: str) -> str:
    rig.start()
    model, first, batch = toys.llama(use_cache=False), toys.llama(), toys.lm_batch(2 * rig.world())
    replica = rig.rank() // 2 if strategy == "hybrid" else rig.rank()
    for one, seed in ((model, replica), (first, 0)):
        torch.manual_seed(seed)
        torch.nn.init.normal_(one.lm_head.weight, std=0.02)
    model, optimizer = habits.sharded(fsdp, model, (strategy,))
    if "evaluate" in flags:
        with torch.no_grad():
            model(**toys.mine(batch))
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    return reference.expect_weights(model, reference.sgd(first, batch))


WRONG, SENT = "wrong: .*weights", {"meta": "rank 0 sends all the weights"}
CASES = [
    Case(own_seeds, (1, "no-shard"), fails_with=WRONG, proven_on=("latest", "oldest"), not_with=SENT),
    Case(own_seeds, (1, "hybrid", "evaluate"), fails_with=WRONG, proven_on=("latest",), ranks=4, not_with=SENT),
    Case(own_seeds, (2, "hybrid", "evaluate"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2, ranks=4),
]
