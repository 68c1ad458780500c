"""`ShardedGradScaler` hands a fused optimizer an overflow flag that it cannot use.

After `unscale_` the flag has a dimension too many, and the step crashes. Without `unscale_` it is this rank's alone, so
only the ranks whose shards have overflowed skip the step and lower their scale. Here the gradients are always unscaled
first, as they are for other optimizers. Delete this patch when the scaler gives fused optimizers all ranks' flag.
"""

from typing import Any

from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import kinds
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.scalers import awaits_unscaling, overflow_flags_as_scalars, skips_by_itself
from fsdp_compat.fsdp.tensors import is_shard


def step(original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    # Another library's fused optimizer may ask the scaler for the scale, and so unscale a second time.
    if not skips_by_itself(optimizer) or not scaler.is_enabled() or kinds.has_own_step(optimizer):
        return original(scaler, optimizer, *args, **kwargs)
    if awaits_unscaling(scaler, optimizer):
        if not any(map(is_shard, held_by(optimizer))):  # one rank may step it alone
            return original(scaler, optimizer, *args, **kwargs)
        scaler.unscale_(optimizer)
    note(PATCH.id, "a fused optimizer skips a step on all ranks if any rank's gradients have overflowed")
    with overflow_flags_as_scalars(scaler, optimizer):
        return original(scaler, optimizer, *args, **kwargs)


PATCH = Patch(
    id="fused-loss-scaling",
    fixes="in fp16 under FSDP1, a fused optimizer steps, and all ranks skip the same steps",
    symptom="RuntimeError: output with shape [] doesn't match the broadcast shape [1]",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="the all-reduce of the overflow flag that other optimizers get, in each step",
    upstream="https://github.com/pytorch/pytorch/issues/140514",
    targets=(Wrap("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler.step", step),),
)
