"""Which classes are a model's blocks, when the user has not said."""

from __future__ import annotations

from collections import Counter

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fsdp_compat.features.wrapping import policies
from fsdp_compat.features.wrapping.forward_uses import find_uses
from fsdp_compat.fsdp.units import bare, modules_in
from fsdp_compat.fsdp.user_hooks import watches_pass
from fsdp_compat.fsdp.weights.module_tree import ModuleTree, has_forward, is_container


def block_classes(model: nn.Module) -> list[type[nn.Module]]:
    """List the model's classes that any `_no_split_modules` names, and the repeated blocks they miss."""
    tree, root = ModuleTree(model), bare(model)
    declared = _declared_names(tree)
    named = [module for module in tree.places if module is not root and type(module).__name__ in declared]
    finder = _Finder(tree, named)
    sizes = Counter[type[nn.Module]]()
    for block in finder.blocks(root) or ([] if named else finder.repeated_layers()):
        sizes[type(block)] += finder.size(block)
    # The model's own list is added to only where that saves memory.
    missed = [cls for cls, size in sizes.items() if not named or 50 * size > finder.size(model)]
    unfit = _would_show_shards(tree) if missed else set()
    return list(dict.fromkeys([*map(type, named), *(cls for cls in missed if cls not in unfit)]))


def _would_show_shards(tree: ModuleTree) -> set[type[nn.Module]]:
    """List the classes whose weights `forward` would find changed if they were units."""
    uses = find_uses(tree)
    unfit = {module for module in tree.places if uses.listed and not uses.listed.isdisjoint(tree.weights_in(module))}
    for runner, weight in uses.reads - uses.sure_reads:  # a block would keep such a weight
        outside = (module for holder, _ in weight.holders for module in tree.around(holder) - tree.around(runner))
        unfit.update(module for module in outside if module._modules)
    if watches_pass(tree.root):  # such a hook may read any weight
        unfit.update(tree.places)
    if policies.offloads():
        on_host = find_uses(tree, offloaded=True)
        for runner, weight in (on_host.reads | on_host.listed_now) - uses.reads:
            unfit.update(*(tree.around(holder) - tree.around(runner) for holder, _ in weight.holders))
    return set(map(type, unfit))


def _declared_names(tree: ModuleTree) -> set[str]:
    """A wrapper's `__getattr__` does not count: the module inside it is asked too."""
    classes = {cls for cls in set(map(type, tree.places)) if hasattr(cls, "_no_split_modules")}
    declaring = [module for module in tree.places if type(module) in classes or "_no_split_modules" in vars(module)]
    return {name for module in declaring for name in getattr(module, "_no_split_modules", None) or ()}


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.numel() for parameter in module.parameters())


class _Finder:
    def __init__(self, tree: ModuleTree, named: list[nn.Module]) -> None:
        self.tree = tree
        self.covered = {inner for module in named for inner in modules_in(module)}
        self.around_named = {outer for module in named for outer in tree.around(module)}
        self._routed: dict[nn.Module, bool] = {}
        self._sizes: dict[nn.Module, int] = {}

    def size(self, module: nn.Module) -> int:
        if module not in self._sizes:
            self._sizes[module] = 0  # ends a cycle
            own = sum(parameter.numel() for parameter in module._parameters.values() if parameter is not None)
            self._sizes[module] = own + sum(map(self.size, module.children()))
        return self._sizes[module]

    def blocks(self, module: nn.Module) -> list[nn.Module]:
        """List the outermost blocks: members of a container, or siblings of one class. A stage gives way to its own."""
        children = [bare(c) for c in module.children() if self.covered.isdisjoint((c, bare(c))) and _has_weights(c)]
        siblings = Counter(map(type, children))
        found = []
        for child in children:
            inner = self.blocks(child)
            repeats = is_container(module) or siblings[type(child)] > 1
            found += [child] if repeats and self._is_block(child) and not self._is_stage(child, inner) else inner
        return found

    def _is_block(self, module: nn.Module) -> bool:
        is_adapted_layer = "base_layer" in module._modules or "original_module" in module._modules  # peft's
        is_one_layer = is_adapted_layer or all(name == "parametrizations" for name, _ in module._modules.items())
        is_one_layer |= isinstance(module, ParametrizationList)
        return has_forward(module) and not is_one_layer and module not in self.around_named

    def _is_stage(self, module: nn.Module, inner: list[nn.Module]) -> bool:
        members = [block for block in inner if self.tree.is_member(block) and not self._is_expert(block)]
        repeated = len(set(map(type, members))) < len(members) or is_container(module)
        return repeated and 2 * sum(self.size(block) for block in members) > self.size(module)

    def _is_expert(self, member: nn.Module) -> bool:
        """Experts stand beside a router, which has one row for each of them."""
        container = self.tree.places[member][0][0]
        if container not in self._routed:
            owner = self.tree.places[container][0][0] if self.tree.places.get(container) else container
            beside = [p for child in owner.children() if child is not container for p in child.parameters()]
            rows = {p.shape[0] for p in (*beside, *owner.parameters(recurse=False)) if p.ndim == 2}
            self._routed[container] = len(container._modules) in rows
        return self._routed[container]

    def repeated_layers(self) -> list[nn.Module]:
        """A model with no blocks, such as a Sequential of Linears, is wrapped by its repeated layers."""
        layers = [m for m in self.tree.places if self.size(m) and has_forward(m) and self.tree.is_member(m)]
        counts = Counter(map(type, layers))
        return [layer for layer in layers if counts[type(layer)] > 1 and layer not in self.covered]
