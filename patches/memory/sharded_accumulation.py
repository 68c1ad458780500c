"""Trainer and accelerate enter `no_sync` for all but the last batch of an accumulated step.

FSDP then keeps each unit's whole gradient on every rank. With this patch every batch is reduced at once, and the shards
add up to the same gradient. It is opt-in because it trades that memory for traffic. It mends a default rather than a
fault, so no release will make it unnecessary.
"""

import contextlib
from typing import Any

from fsdp_compat.engine import running
from fsdp_compat.engine.messages import note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import is_fsdp1, is_fsdp2, uncompiled


def no_sync(original: Original, accelerator: Any, model: Any) -> Any:
    root = uncompiled(model)
    if is_fsdp1(root) and root.cpu_offload.offload_params and not running.registry.is_on("offload-accumulation"):
        warn_once(
            "sharded-accumulation has no effect under FSDP1 with CPU offload while offload-accumulation is off, since "
            "each reduction would overwrite the one before. Turn that patch on."
        )
    elif is_fsdp2(root) or (is_fsdp1(root) and root.sharding_strategy.name != "NO_SHARD"):
        note(PATCH.id, "gradients are reduced after every batch and accumulate as shards")
        return contextlib.nullcontext()
    return original(accelerator, model)


PATCH = Patch(
    id="sharded-accumulation",
    fixes="gradients stay sharded during gradient accumulation",
    symptom="The job fits with gradient_accumulation_steps=1 and runs out of memory with 2",
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range()},
    opt_in=True,
    collective="FSDP's gradient reductions run for every batch of an accumulated step, not only for the last",
    upstream="https://github.com/huggingface/accelerate/pull/2531",
    targets=(Wrap("accelerate.accelerator", "Accelerator.no_sync", no_sync),),
)
