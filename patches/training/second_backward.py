"""FSDP1 drops what it needs for a backward pass at the end of the first one that follows a forward pass.

A second one, with `retain_graph=True` or for another forward pass's loss, then finds the weights freed, or under
NO_SHARD reduces nothing. This patch puts it back. Delete it when FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import late_hooks
from fsdp_compat.fsdp.param_groups import has_shards
from fsdp_compat.fsdp.states import stage_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME


def pre_backward_hook(original: Original, state: Any, module: Any, handle: Any, *args: Any) -> Any:
    if handle and stage_of(handle) == "IDLE":
        if late_hooks.has_passed(handle):
            say = note if has_shards(handle) else announce
            say(PATCH.id, "a second backward pass gathers and reduces as the first did")
            late_hooks.restore_pass(state, handle)
        late_hooks.remember_pass(handle)
    return original(state, module, handle, *args)


def register_hook(original: Original, state: Any, handle: Any) -> None:
    if handle:
        late_hooks.forget_pass(handle)
    original(state, handle)


PATCH = Patch(
    id="second-backward",
    fixes="under FSDP1, several backward passes may follow one another, as with retain_graph=True",
    symptom="In the second backward: 'NoneType' object has no attribute 'data', or a storage of size 0",
    needs=("discarded-forward",),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1_RUNTIME, "_pre_backward_hook", pre_backward_hook),
        Wrap(FSDP1_RUNTIME, "_register_post_backward_hook", register_hook),
    ),
)
