"""Splits the units whose parameters FSDP1 could not flatten into one tensor."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from torch import nn

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.features.wrapping.plan import WrapPlan
from fsdp_compat.fsdp.weights.module_tree import WholeWeight, numel

KindOf = Callable[[WholeWeight], Hashable]
Way = Callable[[WholeWeight, nn.Module], nn.Module | None]  # to find a new unit for a weight that must leave this one
Units = dict[nn.Module, list[WholeWeight]]


class MixedUnitError(FsdpCompatError):
    """No arrangement of units keeps two kinds of parameter apart."""


def uniform_units(plan: WrapPlan, kind: KindOf, last_resort: bool = False) -> Units:
    """Return the plan's units, root included, with each odd parameter moved to the smallest module that may take it.

    With `last_resort`, one that has no such place goes where the policy put it, if only a read from outside bars that.
    The read may lie in a branch that never runs, as in peft's prompt tuning, and the job works without the rules.
    """
    units = {module: list(weights) for module, weights in plan.units.items()}

    def fits(weight: WholeWeight, module: nn.Module) -> bool:
        return not plan.objection(module) and (not units.get(module) or kind(units[module][0]) == kind(weight))

    def inner_home(weight: WholeWeight, unit: nn.Module) -> nn.Module | None:
        inside = itertools.takewhile(lambda module: module is not unit, plan.tree.upwards(weight.holders[0][0]))
        # peft keeps the frozen original beside a layer that it trains, and reads it only with the adapter off.
        is_spare = (
            last_resort and unit is plan.tree.root and _is_original(list(plan.tree.upwards(weight.holders[0][0])))
        )
        homes = [
            module
            for module in inside
            if (plan.may_take(module, weight) or (is_spare and plan.is_only_read_outside(module, weight)))
            and fits(weight, module)
        ]
        return min(homes, key=lambda module: plan.is_looked_at_outside(module, weight), default=None)

    def outer_home(weight: WholeWeight, unit: nn.Module) -> nn.Module | None:
        around = (module for module in plan.tree.upwards(unit) if module is not unit and module in plan.units)
        return next((module for module in around if plan.may_take(module, weight)), None)

    def picked_home(weight: WholeWeight, unit: nn.Module) -> nn.Module | None:
        picked = next((module for module in plan.tree.upwards(weight.holders[0][0]) if module in plan.changes), None)
        if last_resort and picked is not None and picked is not unit and plan.is_only_read_outside(picked, weight):
            return picked if fits(weight, picked) else None
        return None

    def home(weight: WholeWeight, unit: nn.Module, *ways: Way) -> nn.Module | None:
        return next((module for way in ways if (module := way(weight, unit)) is not None), None)

    def stuck(groups: Iterable[list[WholeWeight]], unit: nn.Module, *ways: Way) -> list[list[WholeWeight]]:
        return [group for group in groups if any(home(weight, unit, *ways) is None for weight in group)]

    for unit in [module for module in plan.tree.bottom_up if module in units]:
        by_kind = defaultdict(list)
        for weight in units[unit]:
            by_kind[kind(weight)].append(weight)
        if len(by_kind) < 2:
            continue
        groups = by_kind.values()
        hard = stuck(groups, unit, inner_home, picked_home) if unit is plan.tree.root else []
        units[unit] = kept = max(hard or stuck(groups, unit, inner_home) or groups, key=numel)
        for weight in (w for group in groups if group is not kept for w in group):
            if (found := home(weight, unit, inner_home, outer_home, picked_home)) is None:
                raise MixedUnitError(_explain(plan, kept[0], weight))
            units.setdefault(found, []).append(weight)
    return units


def _is_original(upwards: list[nn.Module]) -> bool:
    peft = sys.modules.get("peft.utils.other")
    wrapper = getattr(peft, "AuxiliaryTrainingWrapper", None) or getattr(peft, "ModulesToSaveWrapper", ())
    return any(isinstance(module, wrapper) and module.original_module in upwards for module in upwards)


def _explain(plan: WrapPlan, first: WholeWeight, second: WholeWeight) -> str:
    if first.dtype != second.dtype:
        facts, way_out = [str(w.dtype) for w in (first, second)], "Cast them to one dtype"
    else:
        facts = ["trainable" if w.requires_grad else "frozen" for w in (first, second)]
        way_out = "Set use_orig_params=True"
    return (
        f"FSDP1 cannot keep {plan.name(first)} ({facts[0]}) and {plan.name(second)} ({facts[1]}) in "
        f"one unit, and the model uses them in a way that leaves them no other than the root. {way_out}, or use FSDP2."
    )
