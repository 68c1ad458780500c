"""Sees writes through `tensor.data`, which move no version counter of the tensor's.

`.data` gives an alias with a counter of its own, and only the property itself can hand that over. So while any tensor
is watched, `torch.Tensor` has a property that notes the aliases of those tensors and changes nothing else.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import version_of

_DATA: Any = vars(torch.Tensor.__base__)["data"]
_ALIASES_KEPT = 4096  # tensors may be watched for any number of passes
# By the tensor's id. torch.compile would compile the Python methods of a WeakValueDictionary.
_watches: "dict[int, weakref.ref[DataWrites]]" = {}


class DataWrites:
    def __init__(self, tensors: Iterable[Tensor], replaceable: Iterable[Tensor] = ()) -> None:
        """Those that are `replaceable` are not kept alive. The others may be swapped, which forbids weak references."""
        self._weak = {id(tensor): weakref.ref(tensor) for tensor in replaceable}
        self._held = {id(tensor): tensor for tensor in tensors}
        self.assigned: set[int] = set()  # the ids of the tensors that were given new data
        self._aliases: list[tuple[int, Any]] = []  # each with its tensor's id
        self.is_users_assignment: Callable[[Tensor], bool] = lambda _: True  # FSDP1 makes them too
        self._earlier: dict[int, int] = {}  # writes through aliases that have been let go
        keys = [*self._held, *self._weak]
        self._entry = weakref.ref(self, functools.partial(_forget, keys))
        _watches.update(dict.fromkeys(keys, self._entry))
        if "data" not in vars(torch.Tensor):
            torch.Tensor.data = _NOTING_DATA

    def covers(self, tensor: Tensor) -> bool:
        """A new tensor may have the id of one that has gone."""
        return id(tensor) in self._held or self._weak[id(tensor)]() is tensor

    def counts(self) -> dict[int, int]:
        """Map the id of each tensor that was written to the number of writes."""
        counts = dict(self._earlier)
        for key, alias in self._aliases:
            if writes := version_of(alias):
                counts[key] = counts.get(key, 0) + writes
        return counts

    def count(self) -> int:
        return sum(self.counts().values())

    def note_alias(self, tensor: Tensor, alias: Tensor) -> None:
        if self._aliases and self._aliases[-1][1] is alias:  # a torch function mode asks the property again
            return
        if len(self._aliases) == _ALIASES_KEPT:
            self.let_go_of_aliases()
        self._aliases.append((id(tensor), alias))

    def let_go_of_aliases(self) -> None:
        self._earlier, self._aliases = self.counts(), []

    def restart(self) -> None:
        self._earlier, self._aliases, self.assigned = {}, [], set()

    def close(self) -> None:
        _forget([*self._held, *self._weak], self._entry)
        if not _watches and vars(torch.Tensor).get("data") is _NOTING_DATA:
            del torch.Tensor.data


def is_written(tensor: Tensor) -> bool:
    """Has any watch seen a write to it?"""
    watch = (entry := _watches.get(id(tensor))) and entry()
    return bool(watch and (id(tensor) in watch.assigned or id(tensor) in watch.counts()))


def unwatched_data(tensor: Tensor) -> Any:
    return _DATA.__get__(tensor)


def _forget(keys: list[int], entry: "weakref.ref[DataWrites]") -> None:
    for key in keys:
        if _watches.get(key) is entry:
            del _watches[key]


def _data_of(tensor: Tensor) -> Any:
    alias = _DATA.__get__(tensor)
    if (entry := _watches.get(id(tensor))) and (watch := entry()) and watch.covers(tensor):
        watch.note_alias(tensor, alias)
    return alias


def _assign_data(tensor: Tensor, value: Any) -> None:
    _DATA.__set__(tensor, value)
    if value is tensor:  # as an idle `to` gives
        return
    if (entry := _watches.get(id(tensor))) and (watch := entry()) and watch.covers(tensor):
        if watch.is_users_assignment(tensor):
            watch.assigned.add(id(tensor))
        watch.let_go_of_aliases()  # they would keep the old memory alive


_NOTING_DATA = property(_data_of, _assign_data)
