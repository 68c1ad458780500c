"""Brings a sharded model's weights to the CPU of the ranks that write them, one tensor at a time."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from fsdp_compat.features.checkpoints.spilling import Spill
from fsdp_compat.fsdp.user_hooks import takes_part_in_saving
from fsdp_compat.fsdp.weights.index import Layout, Weight, is_split, outside_autograd
from fsdp_compat.fsdp.weights.parts import Part, on_cpu
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import from_every_rank, on_any_rank


def hooked_on_any_rank(layout: Layout) -> bool:
    """Does the user's code take part in saving? A collective if the save is one: rank 0 alone may have a hook."""
    hooked = takes_part_in_saving(layout.model)
    return on_any_rank(hooked, layout.group) if layout.needs_gather else hooked


def whole_on_cpu(part: Part, keep: bool) -> Any:
    """The whole tensor on the ranks that keep it, and None on the others. A collective."""
    whole = part.gather()
    if not keep:
        return None
    return (
        whole
        if part.gathers_anew and whole.is_cpu and whole.is_contiguous() and _fills_storage(whole)
        else on_cpu(whole)
    )


def _fills_storage(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.untyped_storage().nbytes() == tensor.nbytes


def gather_weights(
    weights: Iterable[Weight], keep: bool, folder: Any = None, file_size: Any = None, group: Any = None
) -> dict[Weight, Any]:
    """The whole weights on the ranks that keep them, and nothing on the others. A collective.

    `folder` is where they are to be saved, in files of `file_size`. A large model then waits on that disk.
    """
    weights = list(weights)
    size = sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights)
    is_joint = any(map(is_split, weights))  # otherwise this rank may be alone
    with outside_autograd(), Spill(folder, size * keep, file_size, group, is_joint) as spill:
        for weight, part in parts_to_gather(weights).items():
            whole = whole_on_cpu(part, keep)
            spill.put(weight, whole.to(weight.dtype) if keep else None)
        return spill.tensors()


def parts_to_gather(weights: list[Weight]) -> dict[Weight, Part]:
    """As on stock, an FSDP1 model that an evaluation has left gathered is not gathered again."""
    parts = {weight: weight.part() for weight in weights}
    split = {weight: weight.slot for weight, part in parts.items() if weight.slot and getattr(part, "group", None)}
    groups = {slot.unit.process_group for slot in split.values()}
    if len(groups) == 1 and all(from_every_rank(all(slot.matches_copy() for slot in split.values()), *groups)):
        parts |= {weight: slot.in_copy() for weight, slot in split.items()}
    return parts


def gather_state_dict(layout: Layout, keep: bool, folder: Any = None, file_size: Any = None) -> dict[str, Any]:
    """One process's `state_dict()` on the ranks that keep it, and an empty one on the others. A collective."""
    values = gather_weights(layout.weights, keep, folder, file_size, layout.group)
    return UnshardedCopy(layout, values).model.state_dict() if keep else {}
