"""Finds a script's copy of a gathered weight's old values, from which it will restore the weight after an edit."""

from typing import Any

import torch

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.tensors import leaves
from fsdp_compat.fsdp.units import Holder

_LOOKS = 2  # each may wait for the device. In the first, a copy of the initial weights looks like a backup


class Backups:
    """Those of one unit's weights."""

    def __init__(self, unit: tuple[Module, ...]) -> None:
        self._unit = unit
        self._found: dict[Holder, list[bool]] = {}

    def exist_for(self, part: Any, weight: Tensor, memory: Tensor) -> bool:
        """Call it after an edit of the gathered `weight`, while this rank's `part` has the old values."""
        if any(map(torch.is_tensor, vars(weight).values())):
            return True
        found = self._found.setdefault(part.holders[0], [])
        if len(found) < _LOOKS:
            found.append(bool(part.shard.numel()) and self._look(part, memory))
        return found[-1]

    def _look(self, part: Any, memory: Tensor) -> bool:
        owners = [module for top in self._unit for module in top.modules() if part.holders[0][0] in module.modules()]
        kept = leaves([value for owner in owners for name, value in vars(owner).items() if name != "_parameters"])
        alike = [each for each in kept if type(each) is torch.Tensor and each.shape == part.shape]
        dense = [each for each in alike if each.layout == torch.strided and not each.is_meta]
        copies = [each for each in dense if not _shares_memory(each, memory)]
        return any(part.cut(each.contiguous()).to(memory).equal(part.shard.to(memory)) for each in copies)


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
