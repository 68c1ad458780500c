"""The index of a model before it is sharded: its modules, weights and ties. Imports no torch at the top."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.quantized import is_packed
from fsdp_compat.fsdp.units import Holder, bare, modules_in

Tie = list[Holder]  # the places in which one tensor is registered


class WholeWeight:
    """A parameter, known by where it is held. Keeping the tensor itself would keep it whole after it is sharded."""

    def __init__(self, parameter: Tensor, holder: Holder) -> None:
        self.holders = [holder]
        self.numel, self.dtype, self.requires_grad = parameter.numel(), parameter.dtype, parameter.requires_grad

    @property
    def is_packed(self) -> bool:
        return is_packed(*self.holders[0])

    @property
    def tensor(self) -> Any:
        return tensor_at(self.holders[0])


class ModuleTree:
    """A model's modules as a graph. A module that is registered in several places has several parents."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.places: dict[Any, list[Holder]] = {root: []}  # parents come first, as in `modules()`
        self.bottom_up: list[Any] = []
        self._shared: set[Any] = set()
        self._around: dict[Any, frozenset[Any]] = {}
        self._always_around: dict[Any, frozenset[Any]] = {}
        self._inside: dict[Any, list[WholeWeight]] = {}
        self._walk(root, set())

    def _walk(self, module: Module, stack: set[Any]) -> None:
        stack.add(module)
        for name, child in module._modules.items():
            if child is None or child in stack:
                continue
            if child in self.places:
                self.places[child].append((module, name))
                self._shared.add(child)
                continue
            self.places[child] = [(module, name)]
            if child._modules:
                self._walk(child, stack)
            else:
                self.bottom_up.append(child)
        stack.remove(module)
        self.bottom_up.append(module)

    def __contains__(self, module: object) -> bool:
        return module in self.places

    def path(self, module: Module) -> str:
        """Return the module's name in the model. One that is registered in several places goes by the first."""
        names = [self.places[outer][0][1] for outer in self.upwards(module) if outer is not self.root]
        return ".".join(reversed(names))

    def name(self, holder: Holder) -> str:
        return f"{self.path(holder[0])}.{holder[1]}".lstrip(".")

    def holder(self, name: str) -> Holder | None:
        """Return the place that has this name, or None if the model lacks the module."""
        *path, leaf = name.split(".")
        module = self.root
        for part in path:
            if part not in module._modules or (module := module._modules[part]) is None:
                return None
        return module, leaf

    def around(self, module: Module) -> frozenset[Any]:
        """Return the module and every module that contains it."""
        if module not in self._around:
            self._around[module] = self.above(module) | {module}
        return self._around[module]

    def above(self, module: Module) -> frozenset[Any]:
        """Return every module that contains this one."""
        places = self.places.get(module, ())
        if len(places) == 1:
            return self.around(places[0][0])
        return frozenset().union(*(self.around(parent) for parent, _ in places))

    def always_around(self, module: Module) -> frozenset[Any]:
        """Return the module and those that lie on every path from the root to it."""
        if module not in self._always_around:
            above = [self.always_around(parent) for parent, _ in self.places.get(module, ())]
            self._always_around[module] = (frozenset.intersection(*above) if above else frozenset()) | {module}
        return self._always_around[module]

    def is_only_parent(self, parent: Any, module: Module) -> bool:
        places = self.places.get(module, ())
        return len(places) == 1 and places[0][0] is parent

    def has_one_path(self, module: Module) -> bool:
        return not self._shared or self._shared.isdisjoint(self.upwards(module))

    def upwards(self, module: Module) -> Iterator[Any]:
        """Yield the module, its first parent, and so on to the root."""
        yield module
        while self.places.get(module):
            module = self.places[module][0][0]
            yield module

    def is_member(self, module: Module) -> bool:
        """Does a list, dict or Sequential hold the module, as it would a block?"""
        for parent, _ in self.places.get(module, ()):
            if is_container(parent) or (bare(parent) is bare(module) and self.is_member(parent)):
                return True
        return False

    @functools.cached_property
    def weights(self) -> dict[int, WholeWeight]:
        """The keys are the parameters' ids, so first ask for this before anything is sharded."""
        weights: dict[int, WholeWeight] = {}
        for module in self.places:
            for name, parameter in module._parameters.items():
                if id(parameter) in weights:
                    weights[id(parameter)].holders.append((module, name))
                elif parameter is not None:
                    weights[id(parameter)] = WholeWeight(parameter, (module, name))
        return weights

    @functools.cached_property
    def _held_by(self) -> dict[Any, list[WholeWeight]]:
        held: dict[Any, list[WholeWeight]] = {}
        for weight in self.weights.values():
            for module, _ in weight.holders:
                held.setdefault(module, []).append(weight)
        return held

    def weight_of(self, parameter: object) -> WholeWeight | None:
        """The answer holds only until the first unit is sharded."""
        return self.weights.get(id(parameter))

    def weights_in(self, module: Module) -> list[WholeWeight]:
        if module not in self._inside:
            held = self._held_by
            found = {weight: None for inner in modules_in(module) if inner in held for weight in held[inner]}
            self._inside[module] = list(found)
        return self._inside[module]

    def ties(self, buffers: bool = False, by_memory: bool = False) -> list[Tie]:
        """List the parameters, and the buffers if asked, that have several holders now, in the model's order.

        A module that appears twice in the model is one holder: its tensors cannot come untied. `by_memory` also
        finds what `load_state_dict(assign=True)` makes of a tie: two parameters on the same values.
        """
        holders: dict[Any, Tie] = {}
        for module in self.places:
            tensors = {**module._parameters, **module._buffers} if buffers and module._buffers else module._parameters
            for name, tensor in tensors.items():
                if tensor is not None:
                    place = by_memory and tensor.data_ptr() and (tensor.data_ptr(), tensor.shape, tensor.stride())
                    holders.setdefault(place or id(tensor), []).append((module, name))
        return [tie for tie in holders.values() if len(tie) > 1]


def numel(weights: Iterable[WholeWeight]) -> int:
    return sum(weight.numel for weight in weights)


def has_forward(module: Module) -> bool:
    import torch

    module = bare(module)
    return forward_of(module) is not torch.nn.Module.forward or "forward" in vars(module)


def forward_of(module: Module) -> Any:
    """Return its class's `forward`. A TorchScript module has none that can be read."""
    return getattr(type(module), "forward", None)


def is_container(module: Module) -> bool:
    import torch

    return isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential))


def tensor_at(holder: Holder) -> Any:
    return _table_of(holder).get(holder[1])


def put_tensor(holder: Holder, tensor: Tensor) -> None:
    _table_of(holder)[holder[1]] = tensor


def restore_tie(tie: Tie) -> None:
    """Give all holders one tensor again: the first that has data, or else the first."""
    held = {holder: tensor for holder in tie if (tensor := tensor_at(holder)) is not None}
    kept = min(held.values(), key=lambda tensor: tensor.is_meta, default=None)
    for holder in held:
        put_tensor(holder, kept)


def _table_of(holder: Holder) -> dict[str, Any]:
    module, name = holder
    return module._buffers if name in module._buffers else module._parameters
