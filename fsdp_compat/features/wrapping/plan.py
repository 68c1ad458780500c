"""The one set of rules that every automatic wrap obeys, under FSDP1 and FSDP2.

A unit's weights exist only while it runs. So a unit may take a parameter only if every use of that parameter happens
inside a call of the unit. What a unit may not take, it leaves to the next unit around it, and the root takes the rest.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fsdp_compat.engine import settings
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.features.wrapping.forward_uses import find_uses
from fsdp_compat.fsdp.weights.module_tree import ModuleTree, WholeWeight, has_forward, numel

TIED = "a tied weight"
READ = "a weight that is read from outside"
BYPASSED = "a child that is called from outside"
MIXED = "its weights differ in dtype or requires_grad from those around it"


class WrapPlan:
    """Decides, for modules offered children first, whether each becomes a unit and which parameters it takes.

    `wrappers` is true for FSDP1, which puts a wrapper in a unit's place; FSDP2 hooks the module itself.
    """

    def __init__(self, root: nn.Module, *, wrappers: bool, ignored: Iterable[nn.Parameter] = ()) -> None:
        self.tree = tree = ModuleTree(root)
        self.units: dict[nn.Module, list[WholeWeight]] = {}
        self.changes: dict[nn.Module, str] = {}  # where the plan departs from what was offered, and why
        self._taken = set(map(tree.weight_of, ignored))
        self._barred: dict[nn.Module, dict[WholeWeight, str]] = defaultdict(dict)

        uses = find_uses(tree, forward_is_call=wrappers)
        self.handled = uses.handled if wrappers else set()
        self._read_now = uses.read_now
        self._lookers: dict[WholeWeight, set[nn.Module]] = defaultdict(set)
        for runner, weight in uses.looks:
            self._lookers[weight].add(runner)
        readers: dict[WholeWeight, dict[nn.Module, bool]] = defaultdict(dict)  # each with whether its read is sure
        for runner, weight in uses.reads:
            if runner is not weight.holders[0][0]:
                readers[weight][runner] = (runner, weight) in uses.sure_reads
        for weight in tree.weights.values():
            if weight in readers or len(weight.holders) > 1 or not tree.has_one_path(weight.holders[0][0]):
                self._bar_weight(weight, {holder for holder, _ in weight.holders}, readers[weight])
        for runner, callee in uses.calls:
            if not tree.is_only_parent(runner, callee):
                around = tree.above(callee)
                if (runner, callee) not in uses.sure_calls:  # it takes nothing from a block that is called as a whole
                    around -= {block for block in filter(self._is_block, around) if (runner, block) in uses.calls}
                self._bar_bypass(runner, callee, around)
        self._bar_generation_routes()

    def _bar(self, modules: Iterable[nn.Module], weights: Sequence[WholeWeight], reason: str) -> None:
        for module in modules:
            self._barred[module].update(dict.fromkeys(weights, reason))

    def _bar_weight(self, weight: WholeWeight, holders: set[nn.Module], readers: dict[nn.Module, bool]) -> None:
        around_any = frozenset().union(*map(self.tree.around, holders))
        self._bar(around_any - frozenset.intersection(*map(self.tree.always_around, holders)), [weight], TIED)
        for reader in readers.keys() - holders:
            outside = around_any - self.tree.around(reader)
            # A read that may never run takes nothing from a block.
            if readers[reader] or not any(map(self._is_block, outside)):
                self._bar(outside, [weight], READ)

    def _is_block(self, module: nn.Module) -> bool:
        return bool(module._modules) and has_forward(module) and self.tree.is_member(module)

    def _bar_bypass(self, runner: nn.Module, callee: nn.Module, around: frozenset[nn.Module]) -> None:
        if skipped := [module for module in around - self.tree.around(runner) if has_forward(module)]:
            self._bar(skipped, self.tree.weights_in(callee), BYPASSED)

    def _bar_generation_routes(self) -> None:
        """`generate` runs on the model inside peft's wrappers, and calls the encoder itself."""
        model = root = self.tree.root
        if callable(getattr(root, "get_base_model", None)) and (model := root.get_base_model()) in self.tree:
            self._bar_bypass(root, model, self.tree.around(model))
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            with contextlib.suppress(AttributeError, NotImplementedError):
                if (encoder := model.get_encoder()) in self.tree:
                    self._bar_bypass(root, encoder, self.tree.above(encoder))

    def name(self, weight: WholeWeight) -> str:
        return self.tree.name(weight.holders[0])

    def objection(self, module: nn.Module) -> str | None:
        """Say why the module cannot be a unit, whatever it holds."""
        if not has_forward(module):
            return "it has no forward"
        if isinstance(module, ParametrizationList):
            return "it stands for a weight"
        if module in self.handled:
            return "the model tests its class or sets its attributes"
        return None

    def may_take(self, module: nn.Module, weight: WholeWeight) -> bool:
        return weight not in self._barred.get(module, ())

    def is_looked_at_outside(self, module: nn.Module, weight: WholeWeight) -> bool:
        """There a shard shows the dtype that it is stored in, not the one that mixed precision computes in."""
        return any(module not in self.tree.around(runner) for runner in self._lookers.get(weight, ()))

    def is_only_read_outside(self, module: nn.Module, weight: WholeWeight) -> bool:
        return self._barred.get(module, {}).get(weight) == READ and len(weight.holders) == 1

    def ignore_dormant_reads(self, module: nn.Module) -> None:
        for weight in self.left_by(module):
            if self.is_only_read_outside(module, weight) and weight not in self._read_now:
                del self._barred[module][weight]

    def split(self, module: nn.Module) -> tuple[list[WholeWeight], list[WholeWeight]]:
        """Part the weights under a module that no unit has yet into those that it may take and those it must leave."""
        pending = [weight for weight in self.tree.weights_in(module) if weight not in self._taken]
        barred = self._barred.get(module, ())
        return [w for w in pending if w not in barred], [w for w in pending if w in barred]

    def offer(self, module: nn.Module) -> bool:
        """Make the module a unit if the rules allow it."""
        if module in self.units:
            return False
        if any(outer in self.units for outer in self.tree.always_around(module)):
            self.changes[module] = "it is already sharded"
            return False
        if objection := self.objection(module):
            self.changes[module] = objection
            return False
        free, left = self.split(module)
        if left:
            self.note_left(module, left[0])
            # A block is worth a unit for whatever it can take; anything else, only for the larger part.
            if not free or (numel(free) < numel(left) and not self.tree.is_member(module)):
                return False
        self.take(module, free)
        return True

    def note_left(self, module: nn.Module, weight: WholeWeight) -> None:
        self.changes[module] = f"it holds {self._barred[module][weight]}, {self.name(weight)}"

    def offer_together(self, modules: Sequence[nn.Module]) -> list[nn.Module]:
        """Make one FSDP2 unit of those of the modules that can take all their parameters between them."""
        group = [m for m in modules if not self.objection(m) and self.units.keys().isdisjoint(self.tree.around(m))]
        while len(whole := [module for module in group if self._is_whole(module, group)]) < len(group):
            group = whole
        self.changes.update({m: "its weights are used elsewhere or already sharded" for m in modules if m not in group})
        for module in group:
            self.take(module, [w for w in self.tree.weights_in(module) if w not in self._taken])
        return group

    def _is_whole(self, module: nn.Module, group: Sequence[nn.Module]) -> bool:
        return all(
            self._barred[module][weight] == TIED
            and all(not self.tree.always_around(holder).isdisjoint(group) for holder, _ in weight.holders)
            for weight in self.left_by(module)
        )

    def left_by(self, module: nn.Module) -> list[WholeWeight]:
        return self.split(module)[1] if self._barred.get(module) else []

    def take(self, module: nn.Module, weights: list[WholeWeight]) -> None:
        self.units[module] = weights
        self._taken.update(weights)

    def offer_or_parts(self, module: nn.Module, is_part: bool = False) -> Iterator[nn.Module]:
        """Yield the module if it becomes a unit. A block that the rules refuse gives way to its large children."""
        if self.offer(module):
            yield module
        elif self.units.keys().isdisjoint(self.tree.always_around(module)):
            is_block = has_forward(module) and (module in self.handled or self.tree.is_member(module))
            if not is_block and not is_part:
                return
            total = numel(self.tree.weights_in(module))
            for child in module.children():
                if 20 * numel(self.split(child)[0]) > total:
                    yield from self.offer_or_parts(child, is_part=True)

    def _is_tied(self, weight: WholeWeight) -> bool:
        return len(weight.holders) > 1 or len(self.tree.places[weight.holders[0][0]]) > 1

    def report(self, patch_id: str) -> None:
        """Say where the plan departs from what was offered: aloud if that changes the numbers or costs sharding."""
        for module, reason in self.changes.items():
            path = self.tree.path(module) if module in self.tree else type(module).__name__
            change = f"changed the wrap of {path} ({reason})"
            note(patch_id, change)
            barred = self._barred.get(module, {})
            if reason.startswith("it holds") and any(w.requires_grad and self._is_tied(w) for w in barred):
                announce(patch_id, f"{change}, so that its holders do not train apart")
            if reason == MIXED:
                announce(patch_id, f"{change}: it is a unit of its own")
            is_block = module not in self.units and module._modules and self.tree.is_member(module)
            if is_block and READ in reason and 2 * numel(barred) > numel(self.tree.weights_in(module)):
                return warn_once(
                    f"{patch_id} {change}: it is no unit, so its weights stay gathered with the module around it. "
                    f"If the code that reads them never runs, set {settings.DISABLE}={patch_id}."
                )
