"""Calls a function as soon as a module has been imported."""

import sys
from collections.abc import Callable, Generator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]
_waiting: dict[str, list[Hook]] = {}


def after_import(name: str, hook: Hook) -> None:
    """Call `hook` once: now if the module is loaded, or else at the end of its first import that succeeds."""
    module = sys.modules.get(name)
    if module is not None:
        return hook(module)
    _waiting.setdefault(name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Leaves the search to the other finders, and puts `_Loader` around what they find."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # tracing agents have finders like this one, which ask it in turn

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), attribute)  # a copy starts with no `_loader`

    @property
    def exec_module(self) -> Callable[[ModuleType], None]:
        """A generator stands in for the method, because its frame takes no room on CPython's frame stack.

        That stack is mapped in 16 KiB pieces, anew each time a call crosses into one. One more frame under all of
        torch's import moves those borders, and the time of the import with them, by up to 3% either way.
        """
        execution = self._execute()
        next(execution)
        return execution.send

    def _execute(self) -> Generator[None, ModuleType, None]:
        module = yield
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        if module.__spec__ and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _waiting.pop(self._name, ()):
            hook(module)
        yield


_finder = _Finder()
