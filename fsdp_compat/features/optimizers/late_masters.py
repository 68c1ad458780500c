"""Stops a script that gives its old parameters gradients after their optimizer has moved to the shards.

They were master weights after all, and would never be stepped. The watch ends when the script lets go of them.
"""

import weakref
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.features.optimizers.step_hooks import StepWatch
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import is_compiling

ID = "early-optimizer"
_given_up = TensorTable()  # each with the optimizer that held it


def watch(optimizer: Optimizer, old_parameters: list[Tensor]) -> None:
    for parameter in old_parameters:
        _given_up.set(parameter, weakref.ref(optimizer))
    if old_parameters:
        _steps.add(ID, _given_up)
        marks.on_undo(ID, _given_up, _steps.remove)


def are_possible() -> bool:
    """Call it ahead of a forward pass, where the hook can be taken off."""
    if _steps.owners() and not _given_up.tensors():
        _steps.release(_given_up)
    return bool(_steps.owners())


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if is_compiling():
        return
    for parameter in _given_up.tensors():
        if parameter.grad is not None and _given_up.get(parameter)() is optimizer:
            raise FsdpCompatError(
                "This optimizer was made before the model was sharded, and has moved to the shards, since only they "
                "had gradients in its first step. Now a parameter that it used to hold has one. To step those as "
                f"master weights, set FSDP_COMPAT_DISABLE={ID}."
            )


_steps = StepWatch[TensorTable](_before_step)
