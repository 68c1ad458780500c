"""Finds where `from x import name` has left an alias."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class AliasSearch:
    """One pass over the thousands of loaded modules serves all the names. It misses aliases that are made later."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._searched = 0  # the size of sys.modules at the last pass
        self._candidates: list[ModuleType] = []

    def modules_holding(self, name: str, value: Any) -> list[ModuleType]:
        if self._searched != len(sys.modules):
            self._searched = len(sys.modules)
            modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
            self._candidates = [module for module in modules if not _namespace(module).keys().isdisjoint(self._names)]
        return [module for module in self._candidates if _namespace(module).get(name) is value]


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Goes around the module's own attribute lookup, so that a lazy module stays asleep."""
    return object.__getattribute__(module, "__dict__")
