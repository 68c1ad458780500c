"""What a gradient scaler knows of one optimizer's gradients. Imports no torch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.library_types import Optimizer


def skips_by_itself(optimizer: Optimizer) -> bool:
    """Does the scaler leave it to the optimizer's kernel to skip a step whose gradients have overflowed?"""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def awaits_unscaling(scaler: Any, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY"


@contextlib.contextmanager
def overflow_flags_as_scalars(scaler: Any, optimizer: Optimizer) -> Iterator[None]:
    """Each counts the ranks that overflowed, and a fused kernel skips only for exactly 1.

    They get their shape back, since `update` adds those of several optimizers in place.
    """
    state = scaler._per_optimizer_states[id(optimizer)]
    flags = state["found_inf_per_device"]
    state["found_inf_per_device"] = {device: flag.reshape(()).clamp(max=1) for device, flag in flags.items()}
    try:
        yield
    finally:
        state["found_inf_per_device"] = flags
