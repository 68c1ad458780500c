"""Finds tensors that a model holds in several places, and ties them again after they were replaced."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Holder(NamedTuple):
    """One place where a tensor is registered."""

    path: str  # the tensor's name in the model
    module: Any
    attribute: str

    @property
    def tensor(self) -> Any:
        return self._table().get(self.attribute)

    def set(self, tensor: Any) -> None:
        self._table()[self.attribute] = tensor

    def _table(self) -> dict[str, Any]:
        return self.module._buffers if self.attribute in self.module._buffers else self.module._parameters


Tie = list[Holder]


def find_ties(model: Any, buffers: bool = False) -> list[Tie]:
    """Each parameter (and buffer, if asked) with several holders, in the model's order.

    A module that appears twice in the model is one holder: its tensors cannot come untied.
    """
    holders: dict[int, Tie] = {}
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers) if buffers else (module._parameters,):
            for name, tensor in table.items():
                if tensor is not None:
                    holders.setdefault(id(tensor), []).append(Holder(f"{prefix}.{name}".lstrip("."), module, name))
    return [tie for tie in holders.values() if len(tie) > 1]


def restore_ties(ties: Iterable[Tie]) -> None:
    """Give all holders of a tie one tensor again: the first that has data, or else the first."""
    for tie in ties:
        held = [holder for holder in tie if holder.tensor is not None]
        tensors = [holder.tensor for holder in held]
        keep = next((tensor for tensor in tensors if not tensor.is_meta), tensors[0] if tensors else None)
        for holder in held:
            holder.set(keep)
