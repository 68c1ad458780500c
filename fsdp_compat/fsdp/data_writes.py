"""Sees writes through `tensor.data`, which move no version counter of the tensor's.

`.data` gives an alias with a counter of its own, and only the property itself can hand that over. So while any tensor
is watched, `torch.Tensor` has a property that notes the aliases of those tensors and changes nothing else.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import version_of

_DATA: Any = vars(torch.Tensor.__base__)["data"]
_ALIASES_KEPT = 4096  # tensors may be watched for any number of passes
_watches: "weakref.WeakValueDictionary[int, DataWrites]" = weakref.WeakValueDictionary()  # by the tensor's id


class DataWrites:
    def __init__(self, tensors: Iterable[Tensor], replaceable: Iterable[Tensor] = ()) -> None:
        """Those that are `replaceable` are not kept alive. The others may be swapped, which forbids weak references."""
        self._weak = {id(tensor): weakref.ref(tensor) for tensor in replaceable}
        self._held = {id(tensor): tensor for tensor in tensors}
        self.aliases: list[Any] = []
        self.was_assigned = False
        self.is_users_assignment: Callable[[Tensor], bool] = lambda _: True  # FSDP1 makes them too
        self._earlier = 0  # writes through aliases that have been let go
        _watches.update(dict.fromkeys([*self._held, *self._weak], self))
        if "data" not in vars(torch.Tensor):
            torch.Tensor.data = _NOTING_DATA

    def covers(self, tensor: Tensor) -> bool:
        """A new tensor may have the id of one that has gone."""
        return id(tensor) in self._held or self._weak[id(tensor)]() is tensor

    def count(self) -> int:
        return self._earlier + sum(filter(None, map(version_of, self.aliases)))

    def let_go_of_aliases(self) -> None:
        self._earlier, self.aliases = self.count(), []

    def restart(self) -> None:
        self._earlier, self.aliases, self.was_assigned = 0, [], False

    def close(self) -> None:
        for key in (*self._held, *self._weak):
            if _watches.get(key) is self:
                del _watches[key]
        if not _watches and vars(torch.Tensor).get("data") is _NOTING_DATA:
            del torch.Tensor.data


def unwatched_data(tensor: Tensor) -> Any:
    return _DATA.__get__(tensor)


def _data_of(tensor: Tensor) -> Any:
    alias = _DATA.__get__(tensor)
    if (watch := _watches.get(id(tensor))) and watch.covers(tensor):
        if len(watch.aliases) == _ALIASES_KEPT:
            watch.let_go_of_aliases()
        watch.aliases.append(alias)
    return alias


def _assign_data(tensor: Tensor, value: Any) -> None:
    _DATA.__set__(tensor, value)
    if (watch := _watches.get(id(tensor))) and watch.covers(tensor) and value is not tensor:  # as an idle `to` gives
        watch.was_assigned |= watch.is_users_assignment(tensor)
        watch.let_go_of_aliases()  # they would keep the old memory alive


_NOTING_DATA = property(_data_of, _assign_data)
