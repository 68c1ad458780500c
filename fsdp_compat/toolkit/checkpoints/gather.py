"""Brings a sharded model's weights to the CPU of the ranks that write them, one tensor at a time."""

from collections.abc import Iterable
from typing import Any

from fsdp_compat.toolkit.checkpoints.layout import Layout, Weight, outside_autograd
from fsdp_compat.toolkit.checkpoints.parts import Part, on_cpu
from fsdp_compat.toolkit.checkpoints.twin import Twin


def whole_on_cpu(part: Part, keep: bool) -> Any:
    """The whole tensor on the ranks that keep it, and None on the others. A collective."""
    whole = part.gather()
    return on_cpu(whole) if keep else None


def gather_weights(weights: Iterable[Weight], keep: bool) -> dict[Weight, Any]:
    """The whole weights on the ranks that keep them, and nothing on the others. A collective."""
    with outside_autograd():
        values = {weight: whole_on_cpu(weight.part(), keep) for weight in weights}
        return {weight: value.to(weight.dtype) for weight, value in values.items() if keep}


def gather_state_dict(layout: Layout, keep: bool) -> dict[str, Any]:
    """One process's `state_dict()` on the ranks that keep it, and an empty one on the others. A collective."""
    values = gather_weights(layout.weights, keep)
    return Twin(layout, values).model.state_dict() if keep else {}
