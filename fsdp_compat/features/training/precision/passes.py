"""Runs a root's forward pass under `Mending`, and its recomputed parts too. Imports no torch at the top."""

import contextlib
import functools
import sys
from typing import Any

from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.function_modes import active_modes
from fsdp_compat.fsdp.states import UnitState, fsdp_version, modules_of, state_of
from fsdp_compat.fsdp.targets import FSDP1

_OPEN, _RECURRENT = "_fsdp_compat_mending", "_fsdp_compat_recurrent"


def mend(root: UnitState) -> tuple[Any, contextlib.ExitStack]:
    """From now until the pass ends. Returns the mode, and a stack that is closed then."""
    from torch import nn

    from fsdp_compat.features.training.precision.mending import Mending

    notes, module = vars(root), modules_of(root)[0]
    if _RECURRENT not in notes:
        notes[_RECURRENT] = [inner for inner in module.modules() if isinstance(inner, nn.RNNBase)]
        if fsdp_version(root) == 2:  # FSDP's own hook does not run after an exception
            module.register_forward_hook(_after_call, always_call=True)
    if _OPEN not in notes:
        mode, stack = notes[_OPEN] = Mending(notes[_RECURRENT]), contextlib.ExitStack()
        stack.enter_context(mode.block())
    return notes[_OPEN]


def end(root: UnitState) -> None:
    if _OPEN in vars(root):
        vars(root).pop(_OPEN)[1].close()


def current() -> Any:
    """The mode of the pass that is running, if it has one."""
    home = sys.modules.get("fsdp_compat.features.training.precision.mending")
    return next((mode for mode in reversed(active_modes()) if isinstance(mode, home.Mending)), None) if home else None


def targets() -> tuple[Wrap, ...]:
    """For the record of each patch that calls `mend`."""
    return (
        *events.after_forward(end),
        Wrap(FSDP1, "FullyShardedDataParallel.forward", _forward),
        Wrap("torch.utils.checkpoint", "CheckpointFunction.forward", _checkpoint),
        Wrap("torch.utils.checkpoint", "_CheckpointFrame.__init__", _checkpoint),
    )


def _after_call(module: Any, *_: Any) -> None:
    end(state_of(module))


def _forward(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(wrapper, *args, **kwargs)
    finally:
        end(wrapper)


def _checkpoint(original: Original, record: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = current()
    return original(record, functools.partial(_run_under, mode, function) if mode else function, *args, **kwargs)


def _run_under(mode: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if current() is mode else mode.block():
        return function(*args, **kwargs)
