"""With CPU offload, FSDP2 starts a gradient's copy to the host and runs the parameter's hooks without waiting for it.

An optimizer that steps from such a hook reads memory that has yet to be filled. Here the copy of a gradient that has a
hook blocks, as it does in newer torch. Delete this patch when the older releases are no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.passes.gradient_hooks import has_hooks
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel


class BlockingCopies(Handler):
    """In a backward pass, FSDP2 reads `pin_memory` only to choose whether the copy blocks."""

    fsdp = 2

    def __init__(self, model: ShardedModel, pinned: list[Any]) -> None:
        super().__init__(model)
        self.pinned = pinned

    @classmethod
    def start(cls, model: ShardedModel) -> "BlockingCopies | None":
        groups: list[Any] = model.groups
        pinned = [param for group in groups for param in group.fsdp_params if param.pin_memory]
        return cls(model, pinned) if pinned else None

    def backward_begun(self) -> None:
        for param in self.pinned:
            if has_hooks(param.sharded_param):
                announce(PATCH.id, "an offloaded parameter's hooks wait until its gradient has reached the host")
                param.pin_memory = False

    def after_backward(self) -> None:
        self.close()

    def close(self) -> None:
        for param in self.pinned:
            param.pin_memory = True


PATCH = Patch(
    id="offloaded-gradient-hooks",
    fixes="under FSDP2's CPU offload, a parameter's post-accumulate hook gets the finished gradient",
    symptom="With CPUOffloadPolicy, an optimizer that steps inside the backward pass gives NaN or random weights",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.6", "2.16.0")},
    targets=events.each_model(BlockingCopies),
)
