"""Splits the units whose parameters FSDP1 could not flatten into one tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from torch import nn

from fsdp_compat.problems import FsdpCompatError
from fsdp_compat.toolkit.wrapping.module_tree import Weight, numel
from fsdp_compat.toolkit.wrapping.plan import WrapPlan

Kind = Callable[[Weight], Hashable]
Units = dict[nn.Module, list[Weight]]


class MixedUnitError(FsdpCompatError):
    """No arrangement of units keeps two kinds of parameter apart."""


def uniform_units(plan: WrapPlan, kind: Kind) -> Units:
    """The plan's units, root included, with each odd parameter moved to the smallest module that may take it."""
    units = {module: list(weights) for module, weights in plan.units.items()}
    for unit in [module for module in plan.tree.bottom_up if module in units]:
        by_kind = defaultdict(list)
        for weight in units[unit]:
            by_kind[kind(weight)].append(weight)
        if len(by_kind) < 2:
            continue
        stuck = [group for group in by_kind.values() if any(_home(plan, units, kind, w, unit) is None for w in group)]
        units[unit] = kept = max(stuck or by_kind.values(), key=numel)
        for weight in (w for group in by_kind.values() if group is not kept for w in group):
            home = _home(plan, units, kind, weight, unit)
            if home is None:
                outer = [
                    m for m in plan.tree.upwards(unit) if m is not unit and m in plan.units and plan.may_take(m, weight)
                ]
                if not outer:
                    raise MixedUnitError(_explain(kept[0], weight))
                home = outer[0]
            units.setdefault(home, []).append(weight)
    return units


def _home(plan: WrapPlan, units: Units, kind: Kind, weight: Weight, unit: nn.Module) -> nn.Module | None:
    for module in plan.tree.upwards(weight.holders[0][0]):
        if module is unit:
            break
        fits = not units.get(module) or kind(units[module][0]) == kind(weight)
        if fits and plan.may_take(module, weight) and not plan.objection(module):
            return module
    return None


def _explain(first: Weight, second: Weight) -> str:
    if first.dtype != second.dtype:
        facts, way_out = [str(w.dtype) for w in (first, second)], "Cast them to one dtype"
    else:
        facts = ["trainable" if w.requires_grad else "frozen" for w in (first, second)]
        way_out = "Set use_orig_params=True"
    return (
        f"FSDP1 cannot keep {first.name} ({facts[0]}) and {second.name} ({facts[1]}) in "
        f"one unit, and the model uses them in a way that leaves them no other than the root. {way_out}, or use FSDP2."
    )
