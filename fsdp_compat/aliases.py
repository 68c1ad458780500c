"""Finds where `from x import name` has left an alias."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class AliasSearch:
    """One pass over the thousands of loaded modules serves all the names. It misses aliases that are made later."""

    def __init__(self, names: Iterable[str], importing: str | None = None) -> None:
        """`importing` names a module whose import is just ending."""
        self._names, self._importing = frozenset(names), importing
        self._searched = 0  # the size of sys.modules at the last pass
        self._candidates: list[ModuleType] = []

    def modules_holding(self, name: str, value: Any) -> list[ModuleType]:
        return [module for module in self._suspects(value) if _namespace(module).get(name) is value]

    def _suspects(self, value: Any) -> list[ModuleType]:
        if self._importing in sys.modules and getattr(value, "__module__", None) == self._importing:
            loaded = sys.modules.copy()  # only what that module has imported can have seen its functions
            return _real(list(loaded.values())[list(loaded).index(self._importing) :])
        if self._searched != len(sys.modules):
            self._searched = len(sys.modules)
            modules = _real(list(sys.modules.values()))
            self._candidates = [module for module in modules if not _namespace(module).keys().isdisjoint(self._names)]
        return self._candidates


def _real(entries: list[Any]) -> list[ModuleType]:
    return [entry for entry in entries if issubclass(type(entry), ModuleType)]


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Goes around the module's own attribute lookup, so that a lazy module stays asleep."""
    return object.__getattribute__(module, "__dict__")
