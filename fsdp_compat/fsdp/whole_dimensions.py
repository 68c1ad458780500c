"""Until training begins, FSDP1's slices tell code that builds an optimizer how many dimensions they have when whole.

All other code, torch's own above all, must go on seeing flat slices. Imports no torch at the top.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from fsdp_compat.fsdp.states import UnitState

_DIMENSIONS, _ENDED = "_fsdp_compat_dimensions", "_fsdp_compat_has_trained"
_NEVER_TOLD = ("torch.", "accelerate.", "peft.", "fsdp_compat.fsdp.", "fsdp_compat.features.", "fsdp_compat.tools.")


def show(unit: UnitState, on_use: Callable[[], object]) -> None:
    import torch

    handle = unit._handle
    if handle is None or not handle.uses_sharded_strategy:
        return
    for parameter, shape in zip(handle.flat_param._params or (), handle.flat_param._shapes, strict=False):
        vars(parameter)[_DIMENSIONS] = len(shape)
        if type(parameter) is torch.nn.Parameter and parameter.requires_grad and len(shape) > 1:
            parameter.__class__ = _telling_class()
            _telling_class().on_use = staticmethod(on_use)


def hide(root: UnitState) -> None:
    """torch's optimizers take their fast path only for the exact class."""
    import torch

    if not vars(root).get(_ENDED):
        vars(root)[_ENDED] = True
        for parameter in (p for handle in root._all_handles for p in handle.flat_param._params or ()):
            if type(parameter) is _telling_class():
                parameter.__class__ = torch.nn.Parameter


def within(parameter: Any) -> list[int]:
    """The number of dimensions of each weight that this parameter stands for."""
    return list(map(len, vars(parameter).get("_shapes", ()))) or [vars(parameter).get(_DIMENSIONS, parameter.dim())]


@functools.cache
def _telling_class() -> Any:
    import torch

    def dimensions(parameter: Any) -> int:
        actual = torch.Tensor.dim(parameter)
        whole = vars(parameter).get(_DIMENSIONS, actual)
        if whole == actual or not _builds_optimizer(sys._getframe(1)):
            return actual
        type(parameter).on_use()
        return whole

    members = {"dim": dimensions, "ndimension": dimensions, "ndim": property(dimensions)}
    return type("Parameter", (torch.nn.Parameter,), members)


def _builds_optimizer(frame: FrameType | None) -> bool:
    """Does the caller, or the function whose comprehension or helper it is, name a parameter group's keys?"""
    home = frame.f_globals.get("__name__", "") if frame else ""
    if home.startswith(_NEVER_TOLD) and home != "torch.optim._muon":
        return False
    for _ in range(4):
        if frame is None or frame.f_globals.get("__name__") != home:
            break
        code = frame.f_code
        constants = [part for one in code.co_consts for part in (one if isinstance(one, tuple) else [one])]
        if {"params", "weight_decay", "Muon"} & {*code.co_names, *(one for one in constants if isinstance(one, str))}:
            return True
        frame = frame.f_back
    return False
