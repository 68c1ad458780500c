"""The root moves its inputs to the device and takes the first result, of which there is none if it had no inputs.

FSDP2 does so only on an accelerator. Delete this patch when torch before 2.16 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2

NO_INPUTS = Demand()
FSDP1_FAILS = {"torch": Range(fixed="2.7")}


def move_inputs(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    moved = original(*args, **kwargs)
    if moved[0]:
        return moved
    note(PATCH.id, "a forward pass needs no inputs")
    return ((),), ({},)


PATCH = Patch(
    id="forward-without-inputs",
    fixes="a sharded model may be called with no arguments",
    symptom="In _root_pre_forward: IndexError: tuple index out of range",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range(fixed="2.16")},
    upstream="https://github.com/pytorch/pytorch/pull/183943",
    targets=(
        *events.called_without_inputs(NO_INPUTS.turn_on),
        Wrap(FSDP1_RUNTIME, "_to_kwargs", move_inputs, only_here=True, demand=NO_INPUTS, when=FSDP1_FAILS),
        Wrap(FSDP2_STATE, "_to_kwargs", move_inputs, only_here=True, demand=NO_INPUTS, when=HAS_FSDP2),
    ),
)
