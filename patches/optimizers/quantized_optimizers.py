"""bitsandbytes' optimizers hand their kernels FSDP2's DTensors, and torch cannot gather quantized state for a save.

Here they step on this rank's shards, and their state and torchao's is saved as plain moments. Delete this patch when
both libraries save and load their state under FSDP.
"""

from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.features.optimizers import kinds, pairing
from fsdp_compat.features.optimizers.step_hooks import take_over_step


def paired(optimizer: Optimizer) -> None:
    if kinds.is_bitsandbytes(optimizer):
        from fsdp_compat.features.optimizers.quantized import plan_local_step

        take_over_step(PATCH.id, optimizer, kinds.updating_class(optimizer), plan_local_step)


PATCH = Patch(
    id="quantized-optimizers",
    fixes="bitsandbytes' and torchao's optimizers train, save and resume",
    symptom=(
        "At the first save: Boolean value of Tensor with more than one value is ambiguous\n"
        "NotImplementedError: Operator bitsandbytes.optimizer_update_32bit.default does not have a sharding strategy"
    ),
    signatures=(r"Operator bitsandbytes\.\S+ does not have a sharding strategy", r"OptimState\w+ dispatch: attempting"),
    needs=("checkpoint-optimizer", "resume-optimizer"),
    after=("early-optimizer", "whole-matrix-optimizers"),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1633",
    targets=pairing.when_paired(paired),
)
