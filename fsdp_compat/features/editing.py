"""Edits whole weights, and has the shards follow."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.layout import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.packed import is_packed, keep_scales
from fsdp_compat.fsdp.unsharded_copy import UnshardedCopy


@contextlib.contextmanager
def edited_whole(layout: Layout) -> Iterator[Any]:
    """An unsharded copy of a module. If the block ends well, the module takes its weights and attributes.

    A collective, unless this rank holds the weights whole.
    """
    with outside_autograd():
        layout.prepare_to_load()
        values = {weight: weight.part().gather().to(layout.device, copy=True) for weight in layout.weights}
    unsharded = UnshardedCopy(layout, values)
    copies: dict[Any, Any] = dict(unsharded.pairs())
    before = {module: dict(vars(copy)) for module, copy in copies.items()}
    yield unsharded.model
    edited = {weight: getattr(copies[weight.holders[0][0]], weight.holders[0][1]) for weight in layout.weights}
    write_back(edited)
    held = {holder for weight in layout.weights for holder in weight.holders}
    for module, copy in unsharded.pairs():
        changed = {name: value for name, value in vars(copy).items() if before[module].get(name) is not value}
        vars(module).update({name: value for name, value in changed.items() if (module, name) not in held})


def write_back(edited: dict[Weight, Any]) -> None:
    """Each rank takes its part of the whole tensors. Holds no collective."""
    for weight, whole in edited.items():
        if tuple(whole.shape) != weight.shape:
            raise FsdpCompatError(
                f"{weight.name} was changed from shape {weight.shape} to {tuple(whole.shape)}, which its shards cannot "
                "follow, so no weight was changed. Change shapes before the model is sharded."
            )
    with outside_autograd():
        for weight, whole in edited.items():
            part = weight.part()
            part.fill(part.box.cut(whole.data))
            if is_packed(*weight.holders[0]):
                keep_scales(weight.holders[0][0], whole)
