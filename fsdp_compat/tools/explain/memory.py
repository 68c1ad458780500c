"""Counts the bytes that a rank holds, and those that one unsharded process would."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.unit_sizes import local_bytes
from fsdp_compat.tools.explain.result import Bytes
from fsdp_compat.tools.explain.units import UnitTree, own_bytes, whole_bytes, with_parents

_TWO_MOMENTS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta")


def weights(tree: UnitTree) -> Bytes:
    mine = sum(unit.shard_bytes for unit in (*tree.units, tree.outside))
    return Bytes(mine, sum(whole_bytes(weight) for weight in tree.weights))


def buffers(model: Any) -> Bytes:
    total = sum(map(local_bytes, model.buffers()))
    return Bytes(total, total)


def gradients(tree: UnitTree) -> Bytes:
    mine = sum(unit.unreduced_bytes or unit.gradient_bytes for unit in (*tree.units, tree.outside))
    return Bytes(mine, sum(whole_bytes(weight) for weight in tree.weights if weight.trainable))


def optimizer_state(tree: UnitTree, optimizer: Any) -> Bytes | None:
    """Count what the optimizer holds, or will hold after its first step."""
    groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
    trained = [weight for weight in tree.weights if weight.trainable and id(weight.tensor) in groups]
    if optimizer.state:
        states = [(local_part(param).numel(), list(_tensors(state))) for param, state in optimizer.state.items()]
        elements = sum(count for count, tensors in states if tensors)
        scaling = sum(local_bytes(tensor) for _, tensors in states for tensor in tensors if tensor.dim())
        whole = scaling * sum(weight.numel for weight in trained) // max(elements, 1)
        return Bytes(sum(local_bytes(tensor) for _, tensors in states for tensor in tensors), whole)
    mine = whole = 0
    for weight in trained:
        copies = _copies_kept(optimizer, groups[id(weight.tensor)])
        if copies is None:
            return None
        mine, whole = mine + copies * own_bytes(weight), whole + copies * whole_bytes(weight)
    return Bytes(mine, whole)


def most_gathered(tree: UnitTree) -> int:
    """Count the units that stay gathered, one that runs, those around it, and the one that is prefetched."""
    staying = sum(unit.gathered_bytes for unit in tree.units if unit.stays_gathered)
    moments = [(unit,) for unit in tree.units] + [pair for pair in pairwise(tree.units) if pair[1].prefetches]
    in_use = ({found for unit in moment for found in with_parents(unit)} for moment in moments)
    return staying + max((sum(u.gathered_bytes for u in units if not u.stays_gathered) for units in in_use), default=0)


def _tensors(state: Any) -> Iterator[Any]:
    if torch.is_tensor(state):
        yield state
    elif isinstance(state, (dict, list, tuple)):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)


def _copies_kept(optimizer: Any, group: dict[str, Any]) -> int | None:
    """How many tensors of a parameter's size does one of torch's own optimizers keep?"""
    name = type(optimizer).__name__ if type(optimizer).__module__.startswith("torch.optim") else None
    extras = sum(bool(group.get(option)) for option in ("amsgrad", "momentum", "centered"))
    if name in _TWO_MOMENTS:
        return 2 + extras
    return {"SGD": extras, "RMSprop": 1 + extras}.get(name or "")
