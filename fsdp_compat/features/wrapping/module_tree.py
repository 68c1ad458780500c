"""A model's modules as a graph: who contains whom, and which of them can be called."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from fsdp_compat.fsdp.quantized import is_packed
from fsdp_compat.fsdp.units import bare

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
Slot = tuple[nn.Module, str]  # where a parameter is registered


def has_forward(module: nn.Module) -> bool:
    module = bare(module)
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


class Weight:
    """A parameter, known by where it is held. Keeping the tensor itself would keep it whole after it is sharded."""

    def __init__(self, parameter: nn.Parameter, name: str) -> None:
        self.name, self.holders = name, list[Slot]()
        self.numel, self.dtype, self.requires_grad = parameter.numel(), parameter.dtype, parameter.requires_grad

    @property
    def is_packed(self) -> bool:
        return is_packed(*self.holders[0])

    @property
    def tensor(self) -> nn.Parameter:
        holder, name = self.holders[0]
        return holder._parameters[name]


def numel(weights: Iterable[Weight]) -> int:
    return sum(weight.numel for weight in weights)


class ModuleTree:
    """One walk over a model. A module that is registered in several places has several parents."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.names: dict[nn.Module, str] = {}
        self.places: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        self.weights: dict[int, Weight] = {}  # by the id that the parameter had during the walk
        self._own: dict[nn.Module, dict[str, Weight]] = defaultdict(dict)
        self.bottom_up: list[nn.Module] = []
        self._around: dict[nn.Module, frozenset[nn.Module]] = {}
        self._always_around: dict[nn.Module, frozenset[nn.Module]] = {}
        self._walk(root, "", set())

    def _walk(self, module: nn.Module, path: str, stack: set[nn.Module]) -> None:
        self.names[module] = path
        stack.add(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                weight = self.weights.setdefault(id(parameter), Weight(parameter, f"{path}.{name}".lstrip(".")))
                weight.holders.append((module, name))
                self._own[module][name] = weight
        for name, child in module._modules.items():
            if child is not None and child not in stack:
                self.places[child].append((module, name))
                if child not in self.names:
                    self._walk(child, f"{path}.{name}" if path else name, stack)
        stack.remove(module)
        self.bottom_up.append(module)

    def around(self, module: nn.Module) -> frozenset[nn.Module]:
        """The module and every module that contains it."""
        if module not in self._around:
            above = (self.around(parent) for parent, _ in self.places.get(module, ()))
            self._around[module] = frozenset({module}).union(*above)
        return self._around[module]

    def always_around(self, module: nn.Module) -> frozenset[nn.Module]:
        """The module and the modules that lie on every path from the root to it."""
        if module not in self._always_around:
            above = [self.always_around(parent) for parent, _ in self.places.get(module, ())]
            self._always_around[module] = (frozenset.intersection(*above) if above else frozenset()) | {module}
        return self._always_around[module]

    def has_one_path(self, module: nn.Module) -> bool:
        return all(len(self.places.get(outer, ())) < 2 for outer in self.upwards(module))

    def upwards(self, module: nn.Module) -> Iterator[nn.Module]:
        """The module, its first parent, and so on to the root."""
        yield module
        while self.places.get(module):
            module = self.places[module][0][0]
            yield module

    def is_member(self, module: nn.Module) -> bool:
        """Whether a list, dict or Sequential holds the module, as it would a block."""
        for parent, _ in self.places.get(module, ()):
            if isinstance(parent, CONTAINERS) or (bare(parent) is bare(module) and self.is_member(parent)):
                return True
        return False

    def weight_of(self, parameter: object) -> Weight | None:
        """Only until the first unit is sharded."""
        return self.weights.get(id(parameter))

    def slots_in(self, module: nn.Module) -> Iterator[tuple[Slot, Weight]]:
        for inner in module.modules():
            yield from (((inner, name), weight) for name, weight in self._own.get(inner, {}).items())

    def weights_in(self, module: nn.Module) -> list[Weight]:
        if not module._modules:  # most are leaves, and a walk is slow to start
            return list(dict.fromkeys(self._own.get(module, {}).values()))
        return list(dict.fromkeys(weight for inner in module.modules() for weight in self._own.get(inner, {}).values()))
