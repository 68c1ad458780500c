"""Finds the units around a module. torch links a unit to the modules inside it, and never the other way."""

import weakref
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.states import UnitState, state_of
from fsdp_compat.fsdp.units import inner, is_fsdp1, is_fsdp2, is_managed, is_unit, modules_in

_owners: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
_units: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()


def own_modules(unit: Any) -> list[Any]:
    """List the unit and the modules in it, down to and including the next units."""
    return modules_in(unit, into_units=False)


class _Keeper(set[str]):
    """Replaces a module's set of buffer names, and keeps its wrapper alive. A copy or a pickle is the plain set."""

    __slots__ = ("wrapper",)
    wrapper: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)


def record_owner(unit: Any) -> None:
    _units[unit] = None
    if is_fsdp1(unit):  # `FSDP(model).generate` is bound to the model, and nothing else holds the wrapper
        vars(inner(unit))["_non_persistent_buffers_set"] = keeper = _Keeper(inner(unit)._non_persistent_buffers_set)
        keeper.wrapper = unit
    record_modules(unit)


def record_modules(unit: Any) -> None:
    """Call it again for modules that were added after sharding."""
    owner = weakref.ref(unit)
    for module in own_modules(unit)[1:]:
        _owners[module] = owner


def release_wrapper(module: Module) -> None:
    module._non_persistent_buffers_set = set(module._non_persistent_buffers_set)


def unit_around(module: Module) -> Any:
    """Return the innermost one, if there is any."""
    return (owner := _owners.get(module)) and owner()


def units_around(module: Module) -> list[Any]:
    """List the units that this module is or lies in, innermost first."""
    found = [module] if is_unit(module) else []
    while (owner := _owners.get(module)) and (module := owner()) is not None:
        found.append(module)
    return found


def outermost_units() -> list[Any]:
    """List that of every sharded model that is alive, the newest first."""
    return [unit for unit in reversed(list(_units)) if len(units_around(unit)) == 1]


def states_around(module: Module) -> list[UnitState]:
    """List the states of the units that this module is or lies in, outermost first."""
    return [state_of(unit) for unit in reversed(units_around(module))]


def is_under_lost_wrapper(module: Module) -> bool:
    """Does the module lie in an FSDP1 unit of which there is no record?"""
    return is_managed(module) and not units_around(module) and not any(map(is_fsdp2, module.modules()))
