"""Finds where `from x import name` has left an alias, and what other code has put in a target's place."""

import os
import sys
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from fsdp_compat.engine.versions import NEWEST_VERIFIED

# The wrappers of this package's own tools, each with the function that it is sure to call.
forwarded: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_attributes_of = vars(ModuleType)["__dict__"].__get__


def modules_naming(names: Iterable[str]) -> list[ModuleType]:
    """One pass over the thousands of loaded modules serves all the names."""
    if not (wanted := frozenset(names)):
        return []
    modules = [entry for entry in list(sys.modules.values()) if issubclass(type(entry), ModuleType)]
    return [module for module in modules if not _attributes_of(module).keys().isdisjoint(wanted)]


def namespace(owner: Any) -> Any:
    """Goes around a module's own attribute lookup, so that a lazy module stays asleep."""
    return _attributes_of(owner) if issubclass(type(owner), ModuleType) else vars(owner)


def is_planted(module: ModuleType, value: Any) -> bool:
    """Is this a module of a patched library, and the value a function from outside those libraries?"""
    if type(value) is not FunctionType or namespace(module).get("__name__", "").split(".")[0] not in NEWEST_VERIFIED:
        return False
    homes = filter(None, (getattr(sys.modules.get(package), "__file__", None) for package in NEWEST_VERIFIED))
    return not value.__code__.co_filename.startswith(tuple(os.path.dirname(home) + os.sep for home in homes))


def function_in(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, (staticmethod, classmethod)) else attribute


def leads_to(start: Any, goal: Any) -> bool:
    """Other code's wrapper may or may not call what it replaced, and `functools.wraps` says the same of both."""
    link = function_in(start)
    while link is not goal and type(link) is FunctionType and link in forwarded:
        link = forwarded[link]
    return link is goal
