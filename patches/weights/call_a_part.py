"""FSDP gathers a unit's weights only in that unit's forward pass, and takes the first unit that runs for the root.

So the inner model, the embedding or a method such as `encode` finds shards, or breaks the next call of the whole model.
Here a call of any part runs as a pass of the units that hold its weights. Delete this patch when FSDP does that.
"""

from typing import Any

from fsdp_compat.engine import running
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.weights.part_calls import (
    ID,
    TAKEN_OFF,
    after_backward,
    after_forward,
    backward_begun,
    call_part,
    take_off,
)
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules, states_around
from fsdp_compat.fsdp.passes import unit_calls
from fsdp_compat.fsdp.passes.unit_calls import INTERCEPTOR, Interceptor
from fsdp_compat.fsdp.states import UnitState, modules_of
from fsdp_compat.fsdp.targets import FSDP1_HANDLE, FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.units import is_fsdp2


def intercepted(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = call_part if running.registry.is_on(PATCH.id) else unit_calls.call_plainly
    return call(module, *args, **kwargs)


def unit_made(unit: Any) -> None:
    if isinstance(vars(unit).get(INTERCEPTOR), Interceptor):
        del vars(unit)[INTERCEPTOR]
    for module in own_modules(unit):
        if module is not unit and not is_fsdp2(module) and vars(module).get(INTERCEPTOR) is None:
            vars(module)[INTERCEPTOR] = Interceptor(intercepted, module)


def first_use(root: UnitState) -> None:
    tables = map(vars, modules_of(root)[0].modules())
    vars(root)[TAKEN_OFF] = [(t, t[INTERCEPTOR]) for t in tables if isinstance(t.get(INTERCEPTOR), Interceptor)]


def lazy_init(original: Original, state: Any, /, *args: Any) -> Any:
    if unit_calls.is_unused(state):
        if len(modules_of(state)) > 1 and (outermost := states_around(modules_of(state)[0])[0]) is not state:
            unit_calls.initialize(outermost)  # a list of modules cannot be a root
        elif unit_calls.demote_inner_roots(state):
            note(PATCH.id, "a unit that ran before the whole model is no longer a root")
        unit_calls.remember_resharding(state)
    return original(state, *args)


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
        *events.unit_made(unit_made),
        *events.first_use(first_use),
        *events.forward_begun(take_off),
        *events.backward_begun(backward_begun),
        *events.after_forward(after_forward),
        *events.after_backward(after_backward),
        Wrap(FSDP1_HANDLE, "FlatParamHandle._writeback_orig_params", write_back),
        Wrap(FSDP1_RUNTIME, "_lazy_init", lazy_init),
        Wrap(FSDP2_STATE, "FSDPState._lazy_init", lazy_init, when=HAS_FSDP2),
    ),
)
