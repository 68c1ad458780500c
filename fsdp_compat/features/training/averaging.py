"""Averages, after a model's backward pass, the parameters that patches keep whole beside it. Imports no torch."""

import functools
from typing import TYPE_CHECKING

from fsdp_compat.engine import marks
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import UnitState, reduces_gradients

if TYPE_CHECKING:
    from fsdp_compat.features.training.unsharded_parameters import Replicated

_AVERAGED = "_fsdp_compat_averaged"  # on the root, since a set may be added before its first use


def averaged_with(root: UnitState) -> dict[str, "Replicated"]:
    """Each patch has at most one set, under its id."""
    return vars(root).get(_AVERAGED, {})


def average_with(root: UnitState, patch_id: str, parameters: "Replicated") -> None:
    """The patch must subscribe `Averaging`."""
    _remove(patch_id, root)
    vars(root).setdefault(_AVERAGED, {})[patch_id] = parameters
    marks.on_undo(patch_id, root, functools.partial(_remove, patch_id))


class Averaging(Handler):
    def backward_begun(self) -> None:
        for parameters in averaged_with(self.root).values():
            parameters.is_in_model = True

    def after_backward(self) -> None:
        for parameters in averaged_with(self.root).values():
            parameters.after_backward(any(reduces_gradients(self.root)))

    def close(self) -> None:
        for patch_id in list(averaged_with(self.root)):
            _remove(patch_id, self.root)


def _remove(patch_id: str, root: UnitState) -> None:
    if earlier := averaged_with(root).pop(patch_id, None):
        earlier.close()
    if not averaged_with(root):
        vars(root).pop(_AVERAGED, None)
