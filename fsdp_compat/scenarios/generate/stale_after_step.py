"""A forward pass with gradients and no backward pass, just before the step, must leave training as one process's."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, optimizing, reference, sampling, toys
from fsdp_compat.scenarios.case import FSDP2, FSDP2_ACCELERATE, Case


def _train(model: Any, batch: toys.Batch) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(**batch, use_cache=False).loss.backward()
        model(**batch, use_cache=False)
        optimizer.step()
        optimizer.zero_grad()


def forward_before_step(fsdp: int, variant: str) -> str:
    rig.start()
    batch = toys.lm_batch(2 * rig.world())
    alone = sampling.build("llama").train()
    _train(alone, toys.on_device(batch))
    options = sampling.kept_after_forward(fsdp) if variant == "zero2" else {}
    model = jobs.shard(fsdp, sampling.build("llama").train(), **options)
    _train(model, toys.mine(batch))
    return reference.expect_weights(model, alone)


def edit_after_forward(fsdp: int) -> str:
    rig.start()
    batch = toys.on_device(toys.lm_batch(2))
    sharded = jobs.shard(fsdp, toys.llama(use_cache=False), **({"use_orig_params": True} if fsdp == 1 else {}))
    logits = []
    for model in (sharded, toys.llama(use_cache=False).to(rig.device())):
        parameters = list(model.parameters())
        model(**batch)
        with torch.no_grad():
            for parameter in parameters:
                parameter.mul_(2)
        logits.append(model(**batch).logits)
    gap = (logits[0] - logits[1]).abs().max()
    return rig.expect(gap < 1e-4, f"after an edit of the weights the logits are off by {gap:.1e}")


def load_after_forward() -> str:
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp import StateDictType

    rig.start()
    rows, other = toys.mine(toys.lm_batch(2 * rig.world())), toys.llama(initializer_range=0.2).to(rig.device())
    want = other(**rows).logits
    other, model = jobs.shard(1, other), jobs.shard(1, toys.llama())
    model(**rows)
    with (
        FSDP.state_dict_type(other, StateDictType.LOCAL_STATE_DICT),
        FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT),
    ):
        model.load_state_dict(other.state_dict())
    gap = (model(**rows).logits - want).abs().max()
    return rig.expect(gap < 1e-4, f"after a load of weights the logits differ by {gap:.1e}")


SCHEDULE_FREE = {"schedulefree": Range()} | FSDP2_ACCELERATE
WRONG = "wrong: .*weight"
CASES = [
    Case(forward_before_step, (1, "root"), fails_with=WRONG, proven_on=("latest", "v4.57", "oldest")),
    Case(forward_before_step, (1, "zero2"), fails_with=WRONG, proven_on=("latest", "oldest")),
    Case(forward_before_step, (2, "root"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(forward_before_step, (2, "zero2"), fails_with=WRONG, proven_on=("latest",), needs=FSDP2),
    Case(load_after_forward, fails_with=WRONG, proven_on=("latest",)),
    Case(edit_after_forward, (1,), fails_with=WRONG, proven_on=("latest", "oldest")),
    Case(edit_after_forward, (2,), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2),
    *(
        Case(
            optimizing.job,
            args,
            fails_with="wrong: .*the update|size of tensor",
            proven_on=("clients",),
            needs=SCHEDULE_FREE,
        )
        for args in [(1, "schedule-free", "resume"), (1, "schedule-free", "flat"), (2, "schedule-free", "resume")]
    ),
]
