"""Keeps a unit's copies of its caller's lists and dicts in step with the originals. Imports no torch."""

import copy
from collections import deque
from typing import Any

EDITABLE = (dict, list, set, deque)
FIELDS = "__dataclass_fields__"
_ABSENT = object()


class Loan:
    """The containers among the arguments of one call. FSDP copies them to cast, move or hook their tensors.

    The caller's own are not given those tensors, since activation checkpointing runs the unit on the copies again.
    """

    def __init__(self, is_root: bool) -> None:
        self.is_root = is_root
        self._lent: list[tuple[Any, Any, dict[Any, Any]]] = []  # the caller's, the unit's, and what the unit's held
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
            got = given if is_same else _holding(lent, given, got)
            self._origins[id(got)] = got, given
        if not isinstance(got, tuple):
            self._lent.append((given, got, _entries(got) or {}))
        return got

    def settle(self) -> tuple[list[Any], bool]:
        """Pass the unit's edits on. Return the values that it has added, and whether the caller would have lost any."""
        added, is_passed_on = [], False
        for given, got, before in self._lent:
            now = _entries(got) or {}
            written = {key: value for key, value in now.items() if before.get(key, _ABSENT) is not value}
            removed = before.keys() - now.keys()
            if self.is_root and isinstance(given, dict):
                removed = set()  # DDP copies a batch too, so scripts go on to read what the model has popped
            added += [value for value in written.values() if id(value) not in self._origins]
            if got is not given and (written or removed):
                is_passed_on = True
                self._edit(given, got, written, removed, len(before))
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

    def _origin(self, value: Any) -> Any:
        return self._origins.get(id(value), (None, value))[1]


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


def _holding(entries: dict[Any, Any], given: Any, got: Any) -> Any:
    """Return a container with these entries, and of the caller's class where FSDP has made a plain dict of it."""
    if isinstance(given, dict) and type(got) is not type(given):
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
