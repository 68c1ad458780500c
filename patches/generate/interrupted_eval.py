"""An exception in a forward pass skips FSDP's bookkeeping after it, so the units that were running stay gathered.

A job that catches the error, to skip a bad batch or try a smaller one, then trains on those stale copies or fails an
assertion. For passes without gradients, this patch does that bookkeeping on the way out. Delete it when torch does.
"""

import functools
from typing import Any

from fsdp_compat.problems import announce
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module

HOOKED = "_fsdp_compat_unwinds"
CHANGE = "units that a failed evaluation left gathered are freed"


def fsdp1_forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if torch.is_grad_enabled() or unit.training_state is not type(unit.training_state).IDLE:
        return original(unit, *args, **kwargs)
    try:
        return original(unit, *args, **kwargs)
    except Exception:
        from torch.distributed.fsdp import _runtime_utils as runtime

        if unit.training_state.name == "FORWARD_BACKWARD":
            announce(PATCH.id, CHANGE)
            runtime._post_forward(unit, unit._handle, runtime._post_forward_reshard, unit, None, None)
        raise


def fsdp2_root_pre_forward(original: Original, state: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    result = original(state, module, *args, **kwargs)
    if state._is_root and not torch.is_grad_enabled() and HOOKED not in vars(state):
        vars(state)[HOOKED] = module.register_forward_hook(functools.partial(_unwind, state), always_call=True)
    return result


def _unwind(root: Any, module: Any, args: Any, output: Any) -> None:
    import torch

    if output is None and not torch.is_grad_enabled():  # torch passes no output after an exception
        for state in reversed(root._state_ctx.all_states):
            if state._training_state.name == "FORWARD":
                announce(PATCH.id, CHANGE)
                getattr(state, "_modules_to_run_forward", set()).clear()
                state._post_forward(module, args, None)


_FSDP2 = {"torch": Range("2.4")}
PATCH = Patch(
    id="interrupted-eval",
    fixes="training goes on unchanged after an exception in an evaluation pass",
    symptom="After an error in evaluation was caught, some layers train on old weights, or: expected to be in states "
    "[<TrainingState.IDLE: 1>] but current state is TrainingState.FORWARD_BACKWARD",
    needs=("stale-after-eval",),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.forward", fsdp1_forward),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_pre_forward", fsdp2_root_pre_forward, when=_FSDP2),
    ),
)
