"""torch's own optimizer checkpoint resumes a model with a layer that was never used."""

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, lightning_jobs, optimizing, reference, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def resume() -> str:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    rig.start()
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    model.spare = torch.nn.Linear(8, 8)
    want, model = reference.adam(model, batch), jobs.shard(2, model)
    first, second = (torch.optim.AdamW(model.parameters(), **reference.ADAM) for _ in range(2))
    optimizing.train(model, first, toys.mine(batch))
    set_optimizer_state_dict(model, second, get_optimizer_state_dict(model, first))
    optimizing.train(model, second, toys.mine(batch))
    return reference.expect_weights(model, want)


FAILS = "Missing optimizer state|Missing key|create_default_local_load_plan|KeyError: 'spare"
CASES = [
    Case(resume, fails_with=FAILS, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(
        lightning_jobs.job, (2, "sharded"), fails_with=FAILS, proven_on=("clients",), needs={"lightning": Range("2.3")}
    ),
]
