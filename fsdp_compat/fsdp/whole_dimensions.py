"""Until training begins, FSDP1's slices tell code that builds an optimizer how many dimensions they have when whole.

All other code, torch's own above all, must go on seeing flat slices. Imports no torch at the top.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from fsdp_compat.fsdp.states import UnitState

_DIMENSIONS, _ENDED, _ASKED = "_fsdp_compat_dimensions", "_fsdp_compat_has_trained", "_fsdp_compat_was_asked"
_NEVER_TOLD = ("torch.", "accelerate.", "peft.", "fsdp_compat.fsdp.", "fsdp_compat.features.", "fsdp_compat.tools.")


def show(unit: UnitState, on_use: Callable[[], object]) -> None:
    import torch

    handle = unit._handle
    if handle is None or (handle._use_orig_params and not handle.uses_sharded_strategy):
        return
    flat = handle.flat_param
    for parameter, shape in zip(flat._params or (), flat._shapes, strict=False):
        vars(parameter)[_DIMENSIONS] = len(shape)
    for parameter in flat._params or [flat]:
        if type(parameter) is torch.nn.Parameter and parameter.requires_grad and max(within(parameter)) > 1:
            parameter.__class__ = _telling_class()
            _telling_class().on_use = staticmethod(on_use)


def hide(root: UnitState) -> None:
    """torch's optimizers take their fast path only for the exact class."""
    import torch

    if not vars(root).get(_ENDED):
        vars(root)[_ENDED] = True
        for parameter in (p for handle in root._all_handles for p in handle.flat_param._params or [handle.flat_param]):
            if type(parameter) is _telling_class():
                parameter.__class__ = torch.nn.Parameter


def within(parameter: Any) -> list[int]:
    """The number of dimensions of each weight that this parameter stands for."""
    notes = vars(parameter)
    return list(map(len, notes.get("_shapes", ()))) or [notes.get(_DIMENSIONS, len(parameter.shape))]


def was_misjudged(parameter: Any) -> bool:
    """Has code that builds an optimizer asked this flat parameter, for whose weights no one answer is true?"""
    return _ASKED in vars(parameter)


@functools.cache
def _telling_class() -> Any:
    import torch

    def dimensions(parameter: Any) -> int:
        actual = torch.Tensor.dim(parameter)
        counts = set(within(parameter))
        if counts == {actual} or not _builds_optimizer(sys._getframe(1)):
            return actual
        if min(counts) < 2:
            vars(parameter)[_ASKED] = True
            return actual
        type(parameter).on_use()
        return min(counts)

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
