"""Runs a root's forward pass under `Mending`, and its recomputed parts too. Imports no torch at the top."""

import contextlib
import functools
import sys
from typing import Any

from fsdp_compat.engine.record import Demand, Original, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import UnitState, fsdp_version, precision_of
from fsdp_compat.fsdp.targets import FSDP1
from fsdp_compat.fsdp.tensors import active_modes

_MENDS, _FSDP1_CASTS = Demand(), Demand()
_CHECKPOINT = "torch.utils.checkpoint"


class MendedPasses(Handler):
    _recurrent: list[Any] | None = None
    _open: tuple[Any, contextlib.ExitStack] | None = None
    _hook: Any = None

    def mend(self) -> tuple[Any, contextlib.ExitStack]:
        """It lasts until the pass ends. Returns the mode, and a stack that is closed then."""
        from torch import nn

        from fsdp_compat.features.training.precision.mending import Mending

        if self._recurrent is None:
            _MENDS.turn_on()
            self._recurrent = [inner for inner in self.model.module.modules() if isinstance(inner, nn.RNNBase)]
            if self.model.fsdp == 2:  # FSDP's own hook does not run after an exception
                self._hook = self.model.module.register_forward_hook(self.after_forward, always_call=True)
        if self._open is None:
            mode, stack = self._open = Mending(self._recurrent), contextlib.ExitStack()
            stack.enter_context(mode.block())
        return self._open

    def after_forward(self, *_: Any) -> None:
        if self._open:
            (_mode, stack), self._open = self._open, None
            stack.close()

    def close(self) -> None:
        self.after_forward()
        if self._hook:
            self._hook.remove()


def current() -> Any:
    """The mode of the pass that is running, if it has one."""
    home = sys.modules["fsdp_compat.features.training.precision.mending"]
    return next((mode for mode in reversed(active_modes()) if isinstance(mode, home.Mending)), None)


def targets() -> tuple[Wrap, ...]:
    """Each patch that calls `mend` has these in its record."""
    return (
        *events.each_model(MendedPasses),
        Wrap(FSDP1, "FullyShardedDataParallel.forward", _forward, demand=_FSDP1_CASTS),
        *events.state_made(_notice_casts),
        Wrap(_CHECKPOINT, "CheckpointFunction.forward", _reentrant, demand=_MENDS),
        Wrap(_CHECKPOINT, "_checkpoint_without_reentrant_generator", _generator, demand=_MENDS),
        Wrap(_CHECKPOINT, "_checkpoint_without_reentrant_generator_impl", _new_generator, demand=_MENDS, optional=True),
    )


def _notice_casts(state: UnitState) -> None:
    """By the first `mend` it would be too late to wrap the call that is running."""
    if fsdp_version(state) == 1 and (precision_of(state).param_dtype or precision_of(state).buffer_dtype):
        _FSDP1_CASTS.turn_on()


def _forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(unit, *args, **kwargs)
    except BaseException:
        if (passes := MendedPasses.of(unit)) and passes.root is unit:
            passes.after_forward()
        raise


def _reentrant(original: Original, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(context, _like_first_run(function, args), *args, **kwargs)


def _generator(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_like_first_run(function, args), *args, **kwargs)


def _new_generator(original: Original, function: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_like_first_run(function, inputs), inputs, *args, **kwargs)


def _like_first_run(function: Any, inputs: Any) -> Any:
    from fsdp_compat.features.training.precision.inputs import with_same_inputs

    function, mode = with_same_inputs(function, inputs), current()
    return functools.partial(_run_under, mode, function) if mode else function


def _run_under(mode: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if current() is mode else mode.block():
        return function(*args, **kwargs)
