"""FSDP gathers a unit's weights only in that unit's forward pass, and takes the first unit that runs for the root.

So the inner model, the embedding or a method such as `encode` finds shards, or breaks the next call of the whole model.
Here a call of any part runs as a pass of the units that hold its weights. Delete this patch when FSDP does that.
"""

from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.weights.part_calls import (
    ID,
    WholePasses,
    call_part,
)
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules, states_around
from fsdp_compat.fsdp.passes import unit_calls
from fsdp_compat.fsdp.passes.unit_calls import INTERCEPTOR, Interceptor
from fsdp_compat.fsdp.states import UnitState, modules_of
from fsdp_compat.fsdp.targets import FSDP1_HANDLE
from fsdp_compat.fsdp.units import is_fsdp2


def intercept(unit: Any) -> None:
    if isinstance(vars(unit).get(INTERCEPTOR), Interceptor):
        del vars(unit)[INTERCEPTOR]
    for module in own_modules(unit):
        if module is not unit and not is_fsdp2(module) and vars(module).get(INTERCEPTOR) is None:
            vars(module)[INTERCEPTOR] = Interceptor(call_part, module)
    marks.on_undo(ID, unit, stop_intercepting)


def stop_intercepting(unit: Any) -> None:
    for module in own_modules(unit):
        if isinstance(vars(module).get(INTERCEPTOR), Interceptor | None):
            vars(module).pop(INTERCEPTOR, None)


def before_first_use(state: UnitState) -> None:
    if len(modules_of(state)) > 1 and (outermost := states_around(modules_of(state)[0])[0]) is not state:
        unit_calls.initialize(outermost)  # a list of modules cannot be a root
    elif unit_calls.demote_inner_roots(state):
        note(ID, "a unit that ran before the whole model is no longer a root")
    unit_calls.remember_resharding(state, ID)


def write_back(original: Original, handle: Any) -> Any:
    unit_calls.drop_views(handle)
    return original(handle)


PATCH = Patch(
    id=ID,
    fixes="any part of a sharded model can be called, with or without gradients, before or after the first step",
    symptom='model.encode(...) or unwrap_model(model)(...) fails with "\'weight\' must be 2-D" or "got mixed"',
    needs=("stale-after-eval", "stale-after-step"),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    collective="none of its own; the ranks meet in the store before a call of a part that must be gathered",
    targets=(
        *events.unit_made(intercept),
        *events.before_first_use(before_first_use),
        *events.each_model(WholePasses),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._writeback_orig_params", write_back, demand=unit_calls.LEAVES_VIEWS),
    ),
)
