"""Under FSDP2 accelerate picks the layers to checkpoint with the wrap policy, and crashes if there is none.

Here it then checkpoints the model's blocks. Delete this patch when accelerate does without a policy.
"""

from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.wrap_policies import checkpoint_each


def apply_checkpointing(original: Original, accelerator: Any, model: Any) -> Any:
    from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy

    if fsdp2_prepare_auto_wrap_policy(accelerator.state.fsdp_plugin, model) is not None:
        return original(accelerator, model)
    from fsdp_compat.features.wrapping.blocks import block_classes

    note(PATCH.id, "with no wrap policy, activation checkpointing takes the model's blocks")
    checkpoint_each(model, tuple(block_classes(model)))
    return model


PATCH = Patch(
    id="checkpointing-no-wrap",
    fixes="activation_checkpointing works with NO_WRAP under FSDP2",
    symptom="In fsdp2_apply_ac: TypeError: 'NoneType' object is not callable",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"accelerate": Range("1.8.0")},
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_apply_ac", apply_checkpointing),),
)
