"""Counts the bytes that a rank holds, and those that one unsharded process would."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.weights.summary import Layout, local_bytes, with_parents
from fsdp_compat.tools.explain.result import Bytes

_TWO_MOMENTS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta")


def weights(layout: Layout) -> Bytes:
    mine = sum(unit.shard_bytes for unit in (*layout.units, layout.outside))
    return Bytes(mine, sum(weight.whole_bytes for weight in layout.weights))


def buffers(model: Any) -> Bytes:
    total = sum(map(local_bytes, model.buffers()))
    return Bytes(total, total)


def gradients(layout: Layout) -> Bytes:
    mine = sum(unit.unreduced_bytes or unit.gradient_bytes for unit in (*layout.units, layout.outside))
    return Bytes(mine, sum(weight.whole_bytes for weight in layout.weights if weight.trains))


def optimizer_state(layout: Layout, optimizer: Any) -> Bytes | None:
    """What the optimizer holds, or will hold after its first step."""
    groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
    trained = [weight for weight in layout.weights if weight.trains and id(weight.handed_out) in groups]
    if optimizer.state:
        states = [(local_part(param).numel(), list(_tensors(state))) for param, state in optimizer.state.items()]
        elements = sum(count for count, tensors in states if tensors)
        scaling = sum(local_bytes(tensor) for _, tensors in states for tensor in tensors if tensor.dim())
        whole = scaling * sum(weight.shape.numel() for weight in trained) // max(elements, 1)
        return Bytes(sum(local_bytes(tensor) for _, tensors in states for tensor in tensors), whole)
    mine = whole = 0
    for weight in trained:
        copies = _copies_kept(optimizer, groups[id(weight.handed_out)])
        if copies is None:
            return None
        mine, whole = mine + copies * local_bytes(weight.local), whole + copies * weight.whole_bytes
    return Bytes(mine, whole)


def most_gathered(layout: Layout) -> int:
    """The units that stay gathered, one that runs, those around it, and the one that is prefetched."""
    staying = sum(unit.gathered_bytes for unit in layout.units if unit.stays_gathered)
    moments = [(unit,) for unit in layout.units] + [pair for pair in pairwise(layout.units) if pair[1].prefetches]
    in_use = ({found for unit in moment for found in with_parents(unit)} for moment in moments)
    return staying + max((sum(u.gathered_bytes for u in units if not u.stays_gathered) for units in in_use), default=0)


def _tensors(state: Any) -> Iterator[Any]:
    if torch.is_tensor(state):
        yield state
    elif isinstance(state, (dict, list, tuple)):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)


def _copies_kept(optimizer: Any, group: dict[str, Any]) -> int | None:
    """How many tensors of a parameter's size one of torch's own optimizers keeps."""
    name = type(optimizer).__name__ if type(optimizer).__module__.startswith("torch.optim") else None
    extras = sum(bool(group.get(option)) for option in ("amsgrad", "momentum", "centered"))
    if name in _TWO_MOMENTS:
        return 2 + extras
    return {"SGD": extras, "RMSprop": 1 + extras}.get(name or "")
