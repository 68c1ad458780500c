"""Keeps a unit's copies of its caller's lists and dicts in step with the originals. Imports no torch."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from fsdp_compat.fsdp.tensors import is_compiling

EDITABLE = (dict, list, set, deque)
FIELDS = "__dataclass_fields__"
_ABSENT = object()


class Loan:
    """The containers among the arguments of one call. FSDP copies them to cast, move or hook their tensors.

    The caller's own are not given those tensors, since activation checkpointing runs the unit on the copies again.
    """

    def __init__(self, is_root: bool, may_be_recomputed: bool = False) -> None:
        self.is_root, self.may_be_recomputed = is_root, may_be_recomputed
        self._lent: list[tuple[Any, Any, dict[Any, Any]]] = []  # the caller's, the unit's, and what the unit's held
        self._uncopied: set[int] = set()  # the ids of the caller's own that stand in for FSDP's copies
        self._origins: dict[int, tuple[Any, Any]] = {}  # by id: what the unit got, and what the caller gave

    def lend(self, given: Any, got: Any) -> Any:
        """Return what the unit should get for `given`, which FSDP has turned into `got`."""
        if got is given and id(got) in self._origins:  # it is given twice, or holds itself
            return got
        self._origins[id(got)] = got, given
        before, entries = _entries(given), _entries(got)
        if before is None or entries is None:
            return got
        if before.keys() == entries.keys():
            lent = {key: self.lend(before[key], value) for key, value in entries.items()}
            is_same = all(value is before[key] for key, value in lent.items())
            needs_copy = type(got) is type(given) and self._may_hold_back(given)
            if is_same and not needs_copy and got is not given:
                self._uncopied.add(id(given))
            got = given if is_same and not needs_copy else _holding(lent, given, got)
            self._origins[id(got)] = got, given
        if not isinstance(got, tuple):
            self._lent.append((given, got, _entries(got) or {}))
        return got

    def lend_arguments(self, given: Any, got: Any) -> Any:
        """Each is a pair of positional and keyword arguments."""
        return self.lend(given[0], got[0]), {name: self.lend(given[1][name], value) for name, value in got[1].items()}

    def _may_hold_back(self, given: Any) -> bool:
        return self.may_be_recomputed or (self.is_root and isinstance(given, dict))

    def drop(self) -> None:
        self._lent.clear()
        self._origins.clear()

    def settle(self, output: Any = None) -> tuple[list[Any], bool]:
        """Pass the unit's edits on. Return the values that it has added, and whether the caller would have lost any."""
        added, is_passed_on = [], False
        for given, got, before in self._lent:
            now = _entries(got) or {}
            written = {key: value for key, value in now.items() if before.get(key, _ABSENT) is not value}
            removed = before.keys() - now.keys()
            added += [value for value in written.values() if id(value) not in self._origins]
            if self.may_be_recomputed and _is_among(got, output):
                # The caller gets these edits as the result, and checkpointing will need what it gave.
                written, removed = {key: value for key, value in written.items() if key not in before}, set()
            elif self.is_root and isinstance(given, dict):
                # DDP copies a batch too, so scripts go on to read what the model has popped or has had cast.
                removed = set()
                written = {key: value for key, value in written.items() if not self._is_cast(before.get(key), value)}
            if got is not given and (written or removed):
                is_passed_on = True
                self._edit(given, got, written, removed, len(before))
            elif id(given) in self._uncopied and (written or removed):
                is_passed_on = True
        return added, is_passed_on

    def _edit(self, given: Any, got: Any, written: dict[Any, Any], removed: set[Any], length: int) -> None:
        if isinstance(given, set):
            given.difference_update(removed)
            given.update(written)
        elif isinstance(given, list | deque):
            if removed or min(written) < length:
                given.clear()
                written = dict(enumerate(got))
            given.extend(map(self._origin, written.values()))
        else:
            for key in removed:
                given.pop(key, None)
            for key, value in written.items():
                _put(given, key, self._origin(value))

    def _is_cast(self, got: Any, successor: Any) -> bool:
        """Did FSDP change this entry's dtype, and would the value that replaces it hand that to the caller?"""
        own, lent, new = (getattr(value, "dtype", None) for value in (self._origin(got), got, successor))
        return own != lent and new == lent

    def _origin(self, value: Any) -> Any:
        return self._origins.get(id(value), (None, value))[1]


class CastHooks:
    """A module's forward hooks that cast its arguments as FSDP does, and pass its edits on."""

    def __init__(self, cast: Callable[[Any, Any], Any]) -> None:
        self._cast = cast
        self._loan: Loan | None = None

    def before(self, module: Any, args: Any, kwargs: Any) -> Any:
        got = self._cast(args, kwargs)
        if is_compiling():
            return got
        self._loan = Loan(is_root=False) if _holds_editable((*args, *kwargs.values())) else None
        return self._loan.lend_arguments((args, kwargs), got) if self._loan else got

    def after(self, *_: Any) -> None:
        if self._loan:
            self._loan.settle()
            self._loan = None


def _holds_editable(values: tuple[Any, ...]) -> bool:
    """Is there a list, dict or dataclass among them, or in a tuple among them?"""
    for value in values:
        if isinstance(value, EDITABLE) or hasattr(type(value), FIELDS):
            return True
        if isinstance(value, tuple) and _holds_editable(value):
            return True
    return False


def _entries(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, position or field. Anything else has None."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, set):
        return {item: item for item in value}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if hasattr(type(value), FIELDS):
        return {name: getattr(value, name, None) for name in getattr(value, FIELDS)}
    return None


def _is_among(container: Any, output: Any) -> bool:
    return any(value is container for value in (output, *(_entries(output) or {}).values()))


def _holding(entries: dict[Any, Any], given: Any, got: Any) -> Any:
    """Return a container with these entries, with its defaults back where FSDP has made a plain dict of it."""
    if type(given) in (defaultdict, Counter) and type(got) is dict:  # another subclass may refuse to be filled
        got = copy.copy(given)
    held = _entries(got) or {}
    changes = {key: value for key, value in entries.items() if held.get(key, _ABSENT) is not value}
    if changes and isinstance(got, tuple):
        return getattr(got, "_make", type(got))(entries.values())
    for key, value in changes.items():
        _put(got, key, value)
    return got


def _put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, EDITABLE):
        container[key] = value  # type: ignore[index]
    else:
        object.__setattr__(container, key, value)  # a dataclass, which may be frozen
