"""Remembers what each patch has left on other people's objects, so that `undo` can take it off again.

An owner is held weakly. It must not be a tensor, since `torch.utils.swap_tensors` refuses one with a weak reference.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

Cleanup = Callable[[Any], object]
# By patch id, and then by the owner's id and what was left on it.
_left: dict[str, dict[tuple[int, Hashable], tuple["weakref.ref[Any]", Cleanup]]] = {}


def mark(patch_id: str, owner: Any, name: str, value: Any = True) -> None:
    """Set an instance attribute that the owner did not have, until the patch is undone."""
    vars(owner)[name] = value
    _remember(patch_id, owner, name, functools.partial(_unmark, name))


def on_undo(patch_id: str, owner: Any, cleanup: Cleanup) -> None:
    """Call `cleanup(owner)` once when the patch is undone. The function must not keep the owner alive."""
    _remember(patch_id, owner, cleanup, cleanup)


def undo(patch_id: str) -> None:
    for reference, cleanup in reversed(list(_left.pop(patch_id, {}).values())):
        if (owner := reference()) is not None:
            cleanup(owner)


def _remember(patch_id: str, owner: Any, what: Hashable, cleanup: Cleanup) -> None:
    table, key = _left.setdefault(patch_id, {}), (id(owner), what)
    table[key] = weakref.ref(owner, lambda _: table.pop(key, None)), cleanup


def _unmark(name: str, owner: Any) -> None:
    vars(owner).pop(name, None)
