"""An exception in a forward pass skips FSDP's bookkeeping after it, so the units that were running stay gathered.

A job that catches the error, to skip a bad batch or try a smaller one, then trains on those stale copies or fails an
assertion. For passes without gradients, this patch does that bookkeeping on the way out. Delete it when torch does.
"""

import functools
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.passes import end_forward, is_in_forward
from fsdp_compat.fsdp.states import UnitState, states_under
from fsdp_compat.fsdp.targets import FSDP1

HOOKED = "_fsdp_compat_unwinds"
CHANGE = "units that a failed evaluation left gathered are freed"


def fsdp1_forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if torch.is_grad_enabled() or unit.training_state is not type(unit.training_state).IDLE:
        return original(unit, *args, **kwargs)
    try:
        return original(unit, *args, **kwargs)
    except Exception:
        if is_in_forward(unit):
            announce(PATCH.id, CHANGE)
            end_forward(unit, unit, None)
        raise


def fsdp2_forward(root: UnitState, module: Any, *_: Any) -> None:
    import torch

    if not torch.is_grad_enabled() and HOOKED not in vars(root):
        vars(root)[HOOKED] = module.register_forward_hook(functools.partial(_unwind, root), always_call=True)


def _unwind(root: Any, module: Any, args: Any, output: Any) -> None:
    import torch

    if output is None and not torch.is_grad_enabled():  # torch passes no output after an exception
        for state in filter(is_in_forward, reversed(states_under(root))):
            announce(PATCH.id, CHANGE)
            end_forward(state, module, args)


PATCH = Patch(
    id="interrupted-eval",
    fixes="training goes on unchanged after an exception in an evaluation pass",
    symptom="After an error in evaluation was caught, some layers train on old weights, or: expected to be in states "
    "[<TrainingState.IDLE: 1>] but current state is TrainingState.FORWARD_BACKWARD",
    needs=("stale-after-eval",),
    after=("forward-in-summon",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1, "FullyShardedDataParallel.forward", fsdp1_forward),
        *events.forward_begun(fsdp2_forward, only=2),
    ),
)
