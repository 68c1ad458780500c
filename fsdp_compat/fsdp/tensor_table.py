"""Notes on tensors that leave no mark on them, and do not keep them alive. Imports no torch."""

import weakref
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.record import Original, Range, Wrap


class TensorTable:
    """It goes by identity. A patch that fills one needs `SWAPS` among its targets."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Any]] = {}
        _tables.append(self)

    def get(self, tensor: Tensor, default: Any = None) -> Any:
        return self._entries.get(id(tensor), (None, default))[1]

    def set(self, tensor: Tensor, value: Any) -> None:
        key = id(tensor)
        self._entries[key] = weakref.ref(tensor, lambda _: self._entries.pop(key, None)), value

    def setdefault(self, tensor: Tensor, value: Any) -> Any:
        if id(tensor) not in self._entries:
            self.set(tensor, value)
        return self._entries[id(tensor)][1]

    def discard(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def tensors(self) -> list[Any]:
        return [tensor for reference, _ in list(self._entries.values()) if (tensor := reference()) is not None]

    def clear(self) -> None:
        self._entries.clear()

    def among(self, tensors: list[Tensor]) -> list[tuple[int, Any]]:
        """List the position and the note of each tensor that has one."""
        return [(at, entry[1]) for at, tensor in enumerate(tensors) if (entry := self._entries.get(id(tensor)))]


_tables: list[TensorTable] = []


def clear_on_undo(patch_id: str) -> None:
    """Without `SWAPS`, a table's weak references would make torch refuse to swap its tensors."""
    for table in _tables:
        marks.on_undo(patch_id, table, TensorTable.clear)


def _swap_tensors(original: Original, t1: Any, t2: Any) -> None:
    """It refuses a tensor that has a weak reference."""
    taken = [(table, t, table._entries.pop(id(t))[1]) for table in _tables for t in (t1, t2) if id(t) in table._entries]
    try:
        return original(t1, t2)
    finally:
        for table, tensor, value in taken:
            table.setdefault(tensor, value)


SWAPS = Wrap("torch.utils", "swap_tensors", _swap_tensors, when={"torch": Range("2.2")}, optional=True)
