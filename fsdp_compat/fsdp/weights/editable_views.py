"""Views of FSDP1's gathered weights that may be edited between the forward and the backward pass."""

from typing import Any

import torch

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.data_writes import unwatched_data


class _CountedApart(torch.autograd.Function):
    """A unit's views share one count of edits, so autograd would take an edit of one for an edit of all."""

    @staticmethod
    def forward(context: Any, view: Tensor) -> Any:
        return unwatched_data(view)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient


def editable(views: list[tuple[Module, str, Tensor]]) -> list[tuple[Module, str, Tensor]]:
    """Give each view a stand-in with the same memory and gradient. Tied holders share one."""
    with torch.enable_grad():  # as FSDP1 makes its views, since a loss may end with a reference pass
        stand_ins = {id(view): _CountedApart.apply(view) for _, _, view in views}
    return [(module, name, stand_ins[id(view)]) for module, name, view in views]
