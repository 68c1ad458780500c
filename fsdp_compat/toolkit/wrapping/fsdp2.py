"""Holds a run of automatic `fully_shard` calls, children first, to the wrap rules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from fsdp_compat.toolkit.units import is_fsdp2
from fsdp_compat.toolkit.wrapping.module_tree import Weight
from fsdp_compat.toolkit.wrapping.plan import WrapPlan


class Fsdp2Wrap:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.plan: WrapPlan | None = None  # made at the first call: loading may replace the parameters until then
        self._waiting: set[Weight] = set()  # left by a unit, so that `fully_shard` no longer finds them
        self._left: list[Weight] = []
        self._adopted: list[Weight] = []

    def offer(self, target: Any, ignored: Iterable[nn.Parameter]) -> Any:
        """What to shard in place of this module or list of modules, or None."""
        plan = self.plan = self.plan or self._make_plan(ignored)
        self._left, self._adopted = [], []
        if not isinstance(target, nn.Module):
            modules = plan.offer_together(target)
        elif target is self.root:
            plan.take(target, plan.split(target)[0])
            modules = [target]
        elif target in plan.tree.names:
            modules = [target] if plan.offer(target) else []
        else:
            return target
        for module in modules:
            self._left += plan.split(module)[1]
            self._adopted += [weight for weight in plan.units[module] if weight in self._waiting]
        self._waiting.update(self._left)
        return (target if isinstance(target, nn.Module) else modules) if modules else None

    def adjust(self, found: list[nn.Parameter]) -> list[nn.Parameter]:
        """The parameters of the unit that was offered last, given those that `fully_shard` found in it."""
        left = {weight.tensor for weight in self._left}
        return list(dict.fromkeys([*(p for p in found if p not in left), *(w.tensor for w in self._adopted)]))

    def _make_plan(self, ignored: Iterable[nn.Parameter]) -> WrapPlan:
        scalars = [parameter for parameter in self.root.parameters() if parameter.ndim == 0]  # never sharded
        plan = WrapPlan(self.root, wrappers=False, ignored=[*ignored, *scalars])
        for module in filter(is_fsdp2, plan.tree.bottom_up):  # the user's own units
            plan.take(module, plan.tree.weights_in(module))
        return plan
