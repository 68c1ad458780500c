"""A library's attribute, and the one function that stands in it however many patches wrap it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import wrapt

from fsdp_compat.engine import aliases, signatures
from fsdp_compat.engine.aliases import function_in, namespace
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.engine.record import Supply, Wrap

_NOTHING: Any = object()


class MovedTarget(LookupError):
    """The library no longer has what a patch expects."""


def resolve(module: ModuleType, target: Wrap) -> tuple[Any, str] | None:
    """The target's owner and its name there, or None for an optional one that this release lacks."""
    label = f"{module.__name__}.{target.attribute}"
    try:
        owner, name, found = wrapt.resolve_path(module, target.attribute)
    except AttributeError:
        if target.optional:
            return None
        raise MovedTarget(f"{label} is gone") from None
    if isinstance(found, type) or not callable(function_in(found)):
        raise MovedTarget(f"{label} is no longer a function")
    if reason := signatures.misfit(target, function_in(found)):
        raise MovedTarget(f"{label} {reason}")
    return owner, name


def supply(module: ModuleType, target: Supply) -> Callable[[], None] | None:
    """Add the attribute if it is missing, and return the call that takes it away."""
    label = f"{module.__name__}.{target.attribute}"
    *path, name = target.attribute.split(".")
    owner = functools.reduce(getattr, path, module)
    if name in (vars(owner) if path else namespace(module)) or (not path and module_exists(label)):
        return None
    wrapt.apply_patch(owner, name, target.value)
    if isinstance(target.value, ModuleType):
        sys.modules[label] = target.value

    def withdraw() -> None:
        if path:
            delattr(owner, name)
        else:
            namespace(module).pop(name, None)
        sys.modules.pop(label, None)

    return withdraw


def last_of_each(functions: list[Any]) -> list[Any]:
    """Drops the earlier ones of those that are listed twice, also if a measuring tool has put a wrapper on each."""
    by_original = {inspect.unwrap(function): function for function in reversed(functions)}
    return list(reversed(by_original.values()))


@dataclass
class _Placed:
    """Our function. Once `inner` is the original again, whoever still holds it gets stock behaviour."""

    replaced: Any  # nothing, if the attribute is inherited
    original: Any
    inner: Any
    attribute: Any = None


def _stand_in(found: Any, replaced: Any) -> _Placed:
    placed = _Placed(replaced, function_in(found), function_in(found))

    def patched(*args: Any, **kwargs: Any) -> Any:
        return placed.inner(*args, **kwargs)

    function = signatures.posing_as(placed.original, patched)
    if isinstance(found, property):
        placed.attribute = found.getter(function)
    else:
        placed.attribute = type(found)(function) if isinstance(found, (staticmethod, classmethod)) else function
    return placed


class Slot:
    def __init__(self, owner: Any, name: str, label: str, only_here: bool) -> None:
        self.name, self.label = name, label
        self.has_aliases = isinstance(owner, ModuleType) and not only_here
        self.wrappers: list[Wrap] = []  # innermost first
        self._owner = owner
        self._placed: _Placed | None = None
        self._retired: _Placed | None = None  # FSDP2's hooks still hold its function, so it is the one to place again

    @property
    def original(self) -> Any:
        return self._placed and self._placed.original

    def set_wrappers(self, wrappers: list[Wrap], suspects: Iterable[ModuleType]) -> None:
        """`suspects` are the modules that may hold an alias. With no wrapper, the very original is put back."""
        self.wrappers = wrappers
        self._placed = placed = self._placed or self._place(suspects)
        for wrap in wrappers:
            if wrap.demand:
                wrap.demand.when_turned_on.add(self._link)
        self._link()
        if not wrappers:
            self._placed, self._retired = None, placed
            for holder in self._holders(placed.attribute, suspects):
                if placed.replaced is _NOTHING:
                    delattr(holder, self.name)
                else:
                    wrapt.apply_patch(holder, self.name, placed.replaced)

    def is_displaced(self, suspects: Iterable[ModuleType]) -> bool:
        """Does the owner, or a library's alias, hold other code's function?"""
        ours = self._placed and function_in(self._placed.attribute)
        others = [module for module in suspects if self.has_aliases and module is not self._owner]
        if not self.label.startswith("torch."):  # torch imports none of the others: its `gather` is not accelerate's
            others = [module for module in others if not namespace(module).get("__name__", "").startswith("torch.")]
        holders = [self._owner, *(one for one in others if aliases.is_planted(one, namespace(one).get(self.name)))]
        return not all(aliases.leads_to(namespace(holder).get(self.name), ours) for holder in holders)

    def _link(self) -> None:
        if self._placed:
            wanted = last_of_each([wrap.wrapper for wrap in self.wrappers if not wrap.demand or wrap.demand.is_on])
            self._placed.inner = signatures.chain(self._placed.original, wanted)

    def _place(self, suspects: Iterable[ModuleType]) -> _Placed:
        found = wrapt.resolve_path(self._owner, self.name)[2]
        replaced, placed = namespace(self._owner).get(self.name, _NOTHING), self._retired
        if placed is None or placed.replaced is not replaced or placed.original is not function_in(found):
            placed = _stand_in(found, replaced)
        for holder in dict.fromkeys([self._owner, *self._holders(found, suspects)]):
            wrapt.apply_patch(holder, self.name, placed.attribute)
        return placed

    def _holders(self, value: Any, suspects: Iterable[ModuleType]) -> list[Any]:
        candidates = dict.fromkeys([self._owner, *(suspects if self.has_aliases else ())])
        return [holder for holder in candidates if namespace(holder).get(self.name) is value]
