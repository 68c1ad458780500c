"""Edits whole weights, and has the shards follow."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.quantized import is_packed, keep_scales
from fsdp_compat.fsdp.weights.index import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy


@contextlib.contextmanager
def edited_whole(layout: Layout) -> Iterator[Any]:
    """Yield an unsharded copy of a module. If the block ends well, the module takes its weights and attributes.

    This is a collective, unless this rank holds the weights whole.
    """
    with outside_autograd():
        layout.prepare_to_load()
        values = {weight: weight.part().gather().to(layout.device, copy=True) for weight in layout.weights}
    unsharded = UnshardedCopy(layout, values)
    copies: dict[Any, Any] = dict(unsharded.pairs())
    before = {module: dict(vars(shell)) for module, shell in copies.items()}
    yield unsharded.model
    edited = {weight: getattr(copies[weight.holders[0][0]], weight.holders[0][1]) for weight in layout.weights}
    write_back(edited)
    held = {holder for weight in layout.weights for holder in weight.holders}
    for module, shell in copies.items():
        changed = {name: value for name, value in vars(shell).items() if before[module].get(name) is not value}
        vars(module).update({name: value for name, value in changed.items() if (module, name) not in held})


def checked(edited: dict[Weight, Any]) -> dict[Weight, Any]:
    for weight, whole in edited.items():
        if tuple(whole.shape) != weight.shape:
            raise FsdpCompatError(
                f"{weight.name} was changed from shape {weight.shape} to {tuple(whole.shape)}, which its shards cannot "
                "follow, so no weight was changed. Change shapes before the model is sharded."
            )
    return edited


def write_back(edited: dict[Weight, Any]) -> None:
    """Each rank takes its part of the whole tensors, with no collective."""
    with outside_autograd():
        for weight, whole in checked(edited).items():
            part = weight.part()
            part.fill(part.box.cut(whole.data))
            if is_packed(*weight.holders[0]) and type(whole).__module__.startswith("bitsandbytes"):
                keep_scales(weight.holders[0][0], whole)


@contextlib.contextmanager
def loading_into(layout: Layout) -> Iterator[Any]:
    """Yield an unsharded copy without data. If the block ends well, what was loaded into it goes to the shards."""
    unsharded = UnshardedCopy(layout)
    copies: dict[Any, Any] = dict(unsharded.pairs())
    for shell in unsharded.model.modules():
        vars(shell)["load_state_dict"] = functools.partial(_assign, shell.load_state_dict)
    yield unsharded.model
    loaded = {w: v for w in layout.weights for m, name in w.holders if not (v := getattr(copies[m], name)).is_meta}
    with outside_autograd():
        layout.prepare_to_load()
    write_back(loaded)


def _assign(load: Any, state_dict: Any, strict: bool = True, assign: bool = True) -> Any:
    return load(state_dict, strict, assign=True)
