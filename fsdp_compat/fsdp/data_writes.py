"""Sees writes through `tensor.data`, which move no version counter of the tensor's.

`.data` gives an alias with a counter of its own, and only the property itself can hand that over. So while any tensor
is watched, `torch.Tensor` has a property that notes the aliases of those tensors and changes nothing else.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import version_of

_DATA: Any = vars(torch.Tensor.__base__)["data"]
_ALIASES_KEPT = 4096  # tensors may be watched for any number of passes
_watches: "weakref.WeakValueDictionary[int, DataWrites]" = weakref.WeakValueDictionary()  # by the tensor's id


class DataWrites:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.aliases: list[Any] = []
        _watches.update(dict.fromkeys(map(id, self.tensors), self))
        if "data" not in vars(torch.Tensor):
            torch.Tensor.data = _NOTING_DATA

    def has_any(self) -> bool:
        return any(map(version_of, self.aliases))

    def close(self) -> None:
        for key in map(id, self.tensors):
            if _watches.get(key) is self:
                del _watches[key]
        if not _watches and vars(torch.Tensor).get("data") is _NOTING_DATA:
            del torch.Tensor.data


def unwatched_data(tensor: Tensor) -> Any:
    return _DATA.__get__(tensor)


def _data_of(tensor: Tensor) -> Any:
    alias = _DATA.__get__(tensor)
    if watch := _watches.get(id(tensor)):
        if len(watch.aliases) == _ALIASES_KEPT:
            watch.aliases = list(filter(version_of, watch.aliases))[:1]
        watch.aliases.append(alias)
    return alias


_NOTING_DATA = property(_data_of, _DATA.__set__)
