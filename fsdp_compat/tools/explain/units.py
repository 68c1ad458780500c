"""Sorts a model's weights into its units, with their sizes. It gathers nothing and starts no lazy initialisation."""

from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.states import runs_on_copy, state_of
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.unit_sizes import Unit, describe, local_bytes
from fsdp_compat.fsdp.units import Holder, is_unit, plain_name, units
from fsdp_compat.fsdp.weights.index import Layout, Weight


class UnitTree:
    def __init__(self, model: Any) -> None:
        if any(runs_on_copy(state_of(unit)) for unit in units(model)):
            raise FsdpCompatError("explain cannot see the shards inside generate or gathered. Call it before or after.")
        self.weights = [weight for weight in Layout(model).weights if not weight.is_buffer]
        self.by_holder = {holder: weight for weight in self.weights for holder in weight.holders}
        self.paths: dict[Any, str] = {}
        self.units: list[Unit] = []  # children before their parent, as forward passes end
        self.around: dict[Any, Unit | None] = {}  # for each module, the innermost unit that is gathered when it runs
        self._by_state: dict[int, list[Unit]] = {}
        self._visit(model, "", None, root=True)
        self.outside = self._outside_units()

    def name(self, holder: Holder) -> str:
        return f"{self.paths.get(holder[0], '')}.{holder[1]}".lstrip(".")

    def _visit(self, module: Any, path: str, around: Unit | None, root: bool) -> None:
        self.paths[module], new = plain_name(path), []
        if is_unit(module):
            state = id(state_of(module))  # FSDP2 modules that were sharded as one list share it
            if state not in self._by_state:
                new = self._by_state[state] = describe(self.by_holder, self.paths[module], module, root)
            for unit in new:
                unit.parent, around = around, unit
            around, root = next(reversed(self._by_state[state]), around), False
        self.around[module] = around
        for name, child in module.named_children():
            if child not in self.paths:
                self._visit(child, f"{path}.{name}".lstrip("."), around, root)
        self.units += reversed(new)

    def _outside_units(self) -> Unit:
        managed = {weight for unit in self.units for weight in unit.weights}
        weights = {weight: weight.dtype for weight in self.weights if weight not in managed}
        sizes = [(own_bytes(weight), weight.trainable) for weight in weights]
        return Unit("", "", weights, sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


def with_parents(unit: Unit | None) -> Iterator[Unit]:
    while unit:
        yield unit
        unit = unit.parent


def own_elements(weight: Weight) -> tuple[Any, int]:
    """Return this rank's elements, flat, and where they begin, as far as that lines up two weights of one shape."""
    if weight.slot:
        part = weight.slot.in_own_shard()
        return part.local.detach(), part.start
    return local_part(weight.tensor).detach().flatten(), 0


def own_bytes(weight: Weight) -> int:
    return local_bytes(own_elements(weight)[0])


def whole_bytes(weight: Weight) -> int:
    return weight.numel * weight.dtype.itemsize
