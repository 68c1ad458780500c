"""Leads from a parameter that FSDP has replaced, and that a script may still hold, to the shard in its place."""

import weakref
from collections.abc import Iterable
from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import is_dtensor

_places = TensorTable()


def remember(modules: Iterable[Module]) -> None:
    """Call before sharding them, from a patch that has `tensor_table.SWAPS` among its targets."""
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None and not is_dtensor(parameter):
                _places.setdefault(parameter, (weakref.ref(module), name))


def place_of(parameter: Tensor) -> tuple[Any, str]:
    """Return the module that held it, if that is known and alive, and its name there."""
    holder, name = _places.get(parameter, (None, ""))
    return holder and holder(), name


def current(parameters: list[Tensor]) -> list[Any]:
    """Put the shard in the place of each parameter that is no longer in use."""
    found = list(parameters)
    for position, (reference, name) in _places.among(parameters):
        holder, parameter = reference(), parameters[position]
        if holder is None or parameter.grad is not None or holder._parameters.get(name, parameter) is parameter:
            continue
        if not is_dtensor(parameter):
            found[position] = holder._parameters[name]
    return found
