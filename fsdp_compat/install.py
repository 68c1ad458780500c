"""Puts one target into an imported module, and takes it out again.

Wrappers are plain functions: proxy objects cannot be deep-copied or pickled, and `method.__func__` skips them.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from fsdp_compat.aliases import AliasSearch
from fsdp_compat.locate import module_exists
from fsdp_compat.record import Supply, Target, Wrap

_NOTHING: Any = object()
_installs: "weakref.WeakSet[Install]" = weakref.WeakSet()


class MovedTarget(LookupError):
    """The library no longer has what a patch expects."""


class Install:
    """One target in one module. Creating it resolves the target and changes nothing."""

    def __init__(self, module: ModuleType, target: Target) -> None:
        self.target = target
        self.label = f"{module.__name__}.{target.attribute}"
        self.live = False
        *path, self.name = target.attribute.split(".")
        try:
            self.owner: Any = functools.reduce(getattr, path, module)
        except AttributeError:
            self.owner = None
        found = _NOTHING if self.owner is None else inspect.getattr_static(self.owner, self.name, _NOTHING)
        if isinstance(target, Wrap):
            self.wanted = found is not _NOTHING
            if not self.wanted and not target.optional:
                raise MovedTarget(f"{self.label} is gone")
            if self.wanted and (isinstance(found, type) or not callable(_function_in(found))):
                raise MovedTarget(f"{self.label} is no longer a function")
        elif self.owner is None:
            raise MovedTarget(f"the owner of {self.label} is gone")
        else:
            self.wanted = found is _NOTHING and not module_exists(self.label)

    def put_in(self, aliases: AliasSearch | None = None) -> None:
        self.replaced = vars(self.owner).get(self.name, _NOTHING)  # nothing, if inherited or supplied
        if isinstance(self.target, Wrap):
            self.placed = self._wrapped(inspect.getattr_static(self.owner, self.name), self.target.wrapper)
        else:
            assert isinstance(self.target, Supply)
            self.placed = self.target.value
        self.live = True
        _installs.add(self)
        self._swap(self.replaced, self.placed, aliases)

    def take_out(self) -> None:
        """A wrapper that lies under another passes calls through, and goes when the one above it goes."""
        self.live = False
        while dead := next((i for i in _installs if not i.live and i.placed is self._current(i)), None):
            dead._swap(dead.placed, dead.replaced)
            _installs.discard(dead)

    def is_displaced(self) -> bool:
        """Has other code replaced the wrapper with something that does not lead back to it?"""
        current = vars(self.owner).get(self.name)
        return not any(link is _function_in(self.placed) for link in _reachable(current))

    def _current(self, other: "Install") -> Any:
        same_slot = other.owner is self.owner and other.name == self.name
        return vars(self.owner).get(self.name) if same_slot else _NOTHING

    def _wrapped(self, found: Any, wrapper: Callable[..., Any]) -> Any:
        original = _function_in(found)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.live:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        if isinstance(found, property):
            return found.getter(patched)
        return type(found)(patched) if isinstance(found, (staticmethod, classmethod)) else patched

    def _swap(self, old: Any, new: Any, aliases: AliasSearch | None = None) -> None:
        holders = [self.owner]
        if isinstance(self.target, Wrap) and isinstance(self.owner, ModuleType) and not self.target.only_here:
            holders += (aliases or AliasSearch([self.name])).modules_holding(self.name, old)
        elif isinstance(new, ModuleType):
            sys.modules[self.label] = new
        elif isinstance(old, ModuleType):
            sys.modules.pop(self.label, None)
        for holder in holders:
            if new is _NOTHING:
                delattr(holder, self.name)
            else:
                setattr(holder, self.name, new)


def _function_in(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, (staticmethod, classmethod)) else attribute


def _reachable(start: Any) -> Iterator[Any]:
    """A function and those that it wraps, whether it says so in `__wrapped__` or just closes over them."""
    waiting, seen = [start], set()
    while waiting:
        link = _function_in(waiting.pop())
        if id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        if callable(link) and not isinstance(link, type) and hasattr(link, "__wrapped__"):
            waiting.append(link.__wrapped__)
        if isinstance(link, functools.partial):
            waiting += [link.func, *link.args]
        elif isinstance(link, FunctionType):
            waiting += [link.__globals__.get(name) for name in link.__code__.co_names if name in link.__globals__]
            for cell in link.__closure__ or ():
                try:
                    waiting.append(cell.cell_contents)
                except ValueError:  # an empty cell
                    pass
