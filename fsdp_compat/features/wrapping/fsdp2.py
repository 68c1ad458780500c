"""Holds a run of automatic `fully_shard` calls, children first, to the wrap rules."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from fsdp_compat.features.wrapping.plan import WrapPlan
from fsdp_compat.fsdp.units import is_fsdp2, units
from fsdp_compat.fsdp.weights.module_tree import WholeWeight


class Fsdp2Wrap:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.plan: WrapPlan | None = None  # made at the first call: loading may replace the parameters until then
        self._waiting: set[WholeWeight] = set()  # left by a unit, so that `fully_shard` no longer finds them
        self._left: list[WholeWeight] = []
        self._adopted: list[WholeWeight] = []

    def offer(self, target: Any, ignored: Iterable[nn.Parameter]) -> Iterator[Any]:
        """Yield what to shard in place of this module or list of modules. Shard each before asking for the next."""
        plan = self.plan = self.plan or self._make_plan(ignored)
        if not isinstance(target, nn.Module):
            # accelerate takes sentence-transformers' Normalize for a norm. torch cannot subclass what starts with ABC.
            usable = [module for module in target if [*module.parameters()] or not isinstance(module, abc.ABC)]
            if group := plan.offer_together(usable):
                self._begin(plan, group)
                yield group
        elif target is self.root:
            plan.take(target, plan.split(target)[0])
            self._begin(plan, [target])
            yield target
        elif target in plan.tree:
            for module in plan.offer_or_parts(target):
                self._begin(plan, [module])
                yield module
        else:
            self._begin(plan, [])
            yield target

    def _begin(self, plan: WrapPlan, unit: list[nn.Module]) -> None:
        self._left = [weight for module in unit for weight in plan.left_by(module)]
        self._adopted = [weight for module in unit for weight in plan.units[module] if weight in self._waiting]
        self._waiting.update(self._left)

    def adjust(self, found: list[nn.Parameter]) -> list[nn.Parameter]:
        """List the parameters of the unit that was offered last, given those that `fully_shard` found in it."""
        if not self._left and not self._adopted:
            return found
        left = {weight.tensor for weight in self._left}
        return list(dict.fromkeys([*(p for p in found if p not in left), *(w.tensor for w in self._adopted)]))

    def _make_plan(self, ignored: Iterable[nn.Parameter]) -> WrapPlan:
        scalars = [parameter for parameter in self.root.parameters() if parameter.ndim == 0]  # never sharded
        plan = WrapPlan(self.root, wrappers=False, ignored=[*ignored, *scalars])
        for module in filter(is_fsdp2, units(self.root)):  # the user's own
            plan.take(module, list(plan.tree.weights_in(module)))
        return plan
