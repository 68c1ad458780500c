"""Leads from a parameter that FSDP has replaced, and that a script may still hold, to the shard in its place."""

import weakref
from collections.abc import Iterable
from typing import Any

_PLACE = "_fsdp_compat_place"  # plain data: a weak reference would keep the parameter from being swapped or pickled
_holders: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def remember(modules: Iterable[Any]) -> None:
    """Call before sharding them."""
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None and not hasattr(parameter, "placements"):
                _holders[id(module)] = module
                vars(parameter).setdefault(_PLACE, (id(module), name))


def place_of(parameter: Any) -> tuple[int, str]:
    """The id of the module that held it, and its name there."""
    return vars(parameter).get(_PLACE, (0, ""))


def current(parameter: Any) -> Any:
    """The parameter itself if it is still in use."""
    holder, name = place_of(parameter)
    if holder not in _holders or parameter.grad is not None or hasattr(parameter, "placements"):
        return parameter
    return _holders[holder]._parameters.get(name, parameter)
