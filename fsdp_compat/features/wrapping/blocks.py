"""Which classes a model declares as its blocks. Imports no torch."""

from collections.abc import Collection

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.units import modules_in


def declared_names(module: Module) -> set[str]:
    return set(getattr(module, "_no_split_modules", None) or ())


def classes_named(model: Module, names: Collection[str]) -> list[type]:
    """A name that no module of the model has is passed over."""
    return [kind for kind in dict.fromkeys(map(type, modules_in(model))) if kind.__name__ in names]


def block_classes(model: Module) -> list[type]:
    """List those that the model, or any model inside it, declares."""
    return classes_named(model, set().union(*map(declared_names, modules_in(model))))
