"""Learns from the passes that have run which fp32 inputs FSDP may round after all."""

import enum
from typing import Any

import torch

from fsdp_compat.features.precision.mending import HALVES
from fsdp_compat.fsdp.function_modes import storage_of

_READS = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__float__, torch.Tensor.__int__}


class Use(enum.Enum):
    UNSEEN = enum.auto()  # it stays in fp32, and is watched
    ROUNDED = enum.auto()  # the cast changed no value, or the model did nothing but round it, as a convolution does
    EXACT = enum.auto()  # the model computed with it in fp32


class Inputs:
    """The fp32 inputs of all passes that are called alike, by their order."""

    def __init__(self, tensors: list[Any], dtype: Any) -> None:
        self.uses = [Use.ROUNDED if _is_unchanged(tensor, dtype) else Use.UNSEEN for tensor in tensors]

    def by_storage(self, tensors: list[Any], *uses: Use) -> dict[int, Any]:
        return {storage_of(tensor): tensor for tensor, use in zip(tensors, self.uses, strict=True) if use in uses}

    def learn(self, tensors: list[Any], seen: dict[int, Use]) -> None:
        for at, tensor in enumerate(tensors):
            if self.uses[at] is Use.UNSEEN:
                self.uses[at] = seen.get(storage_of(tensor), Use.UNSEEN)


def watch(watched: dict[int, Any], seen: dict[int, Use], function: Any, floats: list[Any], result: Any) -> None:
    """Notes in `seen` what an operation has done with the watched inputs, or with views of them."""
    if not (used := {storage_of(tensor) for tensor in floats} & watched.keys()):
        return
    results = result if isinstance(result, list | tuple) else [result]
    made = [tensor for tensor in results if isinstance(tensor, torch.Tensor) and storage_of(tensor) not in used]
    if function in _READS or any(tensor.dtype not in HALVES for tensor in made):
        seen.update(dict.fromkeys(used, Use.EXACT))
    elif made:
        for storage in used:
            seen.setdefault(storage, Use.ROUNDED)


def _is_unchanged(tensor: Any, dtype: Any) -> bool:
    """Zeros, or one value a row such as a first timestep, say too little about the batches to come."""
    return tensor.shape[1:].numel() > 1 and bool(tensor.any()) and tensor.equal(tensor.to(dtype).float())
