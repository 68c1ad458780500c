"""Brings a sharded model's weights to the CPU of the ranks that write them, one tensor at a time."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.features.checkpoints.spilling import Spill
from fsdp_compat.fsdp.user_hooks import takes_part_in_saving
from fsdp_compat.fsdp.weights.index import Layout, Weight, is_split, outside_autograd
from fsdp_compat.fsdp.weights.parts import Part, on_cpu, part_of
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import failing_together, from_every_rank, on_any_rank
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks


@contextlib.contextmanager
def unsharded_model(
    layout: Layout,
    call: str,
    keep: bool,
    weights: list[Weight] | None = None,
    folder: Any = None,
    file_size: Any = None,
) -> Iterator[Any]:
    """Yield one process's model on the ranks that keep it, and None on the others.

    Only `weights` get data, if they are given. If any is split, this is a collective, and an error in the block is
    raised on every rank. A large model then waits on the disk of `folder`, where it is to go in files of `file_size`.
    """
    weights = layout.weights if weights is None else weights
    is_joint = any(map(is_split, weights))
    size = sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights)
    with outside_autograd(), Spill(folder if is_joint else None, size * keep, file_size, layout.group) as spill:
        for weight, part in parts_to_gather(weights).items():
            whole = whole_on_cpu(part, keep)
            spill.put(weight, whole.to(weight.dtype) if keep else None)
        values = spill.tensors()
        if is_joint:
            layout.reshard_fsdp2()
    with failing_together(f"{call} failed", layout.group) if is_joint else contextlib.nullcontext():
        yield UnshardedCopy(layout, values).model if keep else None


def gather_state_dict(state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Gather the user's state dict. Every rank must call it, and one that keeps nothing gets None for each tensor."""
    with outside_autograd():
        return {key: whole_on_cpu(part_of(v), keep) if torch.is_tensor(v) else v for key, v in state.items()}


def choose_writer(call: str, way_out: str, is_main: bool, group: Any = None) -> bool:
    """Wait for every rank to make the call, and tell whether this one writes."""
    wait_for_all_ranks(call, way_out, group, often_alone=True)
    # is_main_process is true by default, so it picks the writers only if the ranks differ in it.
    return dist.get_rank(group) == 0 if all(from_every_rank(is_main, group)) else is_main


def hooked_on_any_rank(layout: Layout, has_own_gather: bool = False) -> bool:
    """Does the user's code take part in saving? Rank 0 alone may have a hook, so it is a collective if the save is."""
    hooked = has_own_gather or takes_part_in_saving(layout.model)
    return on_any_rank(hooked, layout.group) if layout.needs_gather else hooked


def parts_to_gather(weights: list[Weight]) -> dict[Weight, Part]:
    """As on stock, an FSDP1 model that an evaluation has left gathered is not gathered again."""
    parts = {weight: weight.part() for weight in weights}
    split = {weight: weight.slot for weight, part in parts.items() if weight.slot and getattr(part, "group", None)}
    groups = {slot.unit.process_group for slot in split.values()}
    if len(groups) == 1 and all(from_every_rank(all(slot.matches_copy() for slot in split.values()), *groups)):
        parts |= {weight: slot.in_copy() for weight, slot in split.items()}
    return parts


def whole_on_cpu(part: Part, keep: bool) -> Any:
    """Return the whole tensor on the ranks that keep it, and None on the others. This is a collective."""
    whole = part.gather()
    if not keep:
        return None
    if part.gathers_anew and whole.is_cpu and whole.is_contiguous() and _fills_storage(whole):
        return whole
    return on_cpu(whole)


def _fills_storage(tensor: Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.untyped_storage().nbytes() == tensor.nbytes
