"""Turns what an FSDP1 auto-wrap policy picks into units that obey the wrap rules."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fsdp_compat.engine.messages import announce
from fsdp_compat.features.wrapping.plan import MIXED, WrapPlan
from fsdp_compat.features.wrapping.uniform_units import MixedUnitError, Units, uniform_units
from fsdp_compat.fsdp.units import Holder, modules_in
from fsdp_compat.fsdp.weights.module_tree import WholeWeight

Options = dict[str, Any]
_DECIDE_VALUES = ("process_group", "device_mesh", "mixed_precision")  # of the options that a policy may give a unit


class PlannedUnit(NamedTuple):
    module: nn.Module
    options: Options  # for FSDP's constructor
    left: dict[Holder, WholeWeight]  # held inside the unit, and taken by one around it


class Picks:
    """Stands in for the policy and for the FSDP class while torch's own auto wrap runs dry."""

    def __init__(self, plan: WrapPlan, defaults: Options) -> None:
        self.plan, self.defaults = plan, defaults
        self.options: dict[nn.Module, Options] = {}
        self.computes_in = getattr(defaults.get("mixed_precision"), "param_dtype", None)

    def guard(self, policy: Callable[..., bool]) -> Callable[..., bool]:
        """Make the policy count only the weights that a module may take."""

        def guarded(module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
            if recurse:
                return policy(module=module, recurse=True, nonwrapped_numel=nonwrapped_numel)
            free, left = self.plan.split(module)
            if left and getattr(policy, "keywords", {}).get("min_num_params", math.inf) <= nonwrapped_numel:
                self.plan.note_left(module, left[0])
            return policy(module=module, recurse=False, nonwrapped_numel=sum(weight.numel for weight in free))

        return guarded

    def recorder(self) -> type:
        def record(cls: type, module: nn.Module, **options: Any) -> nn.Module:
            own = [name for name in _DECIDE_VALUES if options.get(name) != self.defaults.get(name)]
            if own:
                self.plan.ignore_dormant_reads(module)
            if own and own != ["mixed_precision"] and module._parameters:  # its parent would mix the ranks' weights
                self.plan.handled.discard(module)
            self.options.update(dict.fromkeys(self.plan.offer_or_parts(module), options))
            if own and any(self.plan.split(module)) and module in self.plan.changes:
                path, reason = self.plan.tree.path(module), self.plan.changes[module]
                announce("safe-fsdp1-units", f"{path} has weights that do not get its own {own[0]}, since {reason}")
            return module

        return type("Recorder", (), {"__new__": record})

    def units(self) -> list[PlannedUnit]:
        """List them children first, without the root."""
        tree = self.plan.tree
        self.plan.take(tree.root, self.plan.split(tree.root)[0])
        taken_by, done, units = self._uniform(), set[WholeWeight](), []
        owned = {weight for weights in taken_by.values() for weight in weights}
        for module in tree.bottom_up[:-1]:
            if module in taken_by:
                if module not in self.options:
                    self.plan.changes[module] = MIXED
                options = next((self.options[m] for m in tree.upwards(module) if m in self.options), self.defaults)
                if options.get("mixed_precision") and self._asks_for_fp32(module, taken_by[module]):
                    precision = dataclasses.replace(options["mixed_precision"], param_dtype=None)
                    options = {**options, "mixed_precision": precision}
                done.update(taken_by[module])
                left = [weight for weight in tree.weights_in(module) if weight in owned and weight not in done]
                units.append(PlannedUnit(module, options, _held_inside(module, left)))
        if weight := self._asks_for_fp32(tree.root, taken_by[tree.root]):
            raise MixedUnitError(
                f"The model keeps {self.plan.name(weight)} in fp32, and FSDP1 can hold it only in the root unit, "
                "which mixed precision casts. Turn mixed precision off, or load the whole model in fp32."
            )
        return units

    def _asks_for_fp32(self, unit: nn.Module, weights: list[WholeWeight]) -> WholeWeight | None:
        """In a unit that was split, find a weight that transformers loads in fp32 and mixed precision would cast."""
        if self.computes_in in (None, torch.float32) or set(weights) == set(self.plan.units.get(unit, ())):
            return None
        lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (self.computes_in is torch.float16)]
        for weight in (weight for weight in weights if weight.dtype is torch.float32):
            around = self.plan.tree.upwards(weight.holders[0][0])
            declared = [pattern for module in around for name in lists for pattern in getattr(module, name, None) or ()]
            if any(re.search(pattern.replace("*", ".*"), self.plan.name(weight)) for pattern in declared):
                return weight
        return None

    def _uniform(self) -> Units:
        def dtype(weight: WholeWeight) -> Any:
            cast_would_corrupt = self.computes_in not in (None, weight.dtype) and weight.is_packed
            return weight.dtype, cast_would_corrupt

        may_mix = self.defaults.get("use_orig_params")
        weights = self.plan.tree.weights.values()
        # Beside an adapter, frozen weights would get gradients and, under mixed precision, an fp32 copy.
        has_base = hasattr(self.plan.tree.root, "peft_config") or any(weight.is_packed for weight in weights)
        if not may_mix or has_base:
            try:
                return uniform_units(self.plan, lambda w: (dtype(w), w.requires_grad), last_resort=not may_mix)
            except MixedUnitError:
                if not may_mix:
                    raise
        return uniform_units(self.plan, dtype, last_resort=True)


def _held_inside(unit: nn.Module, weights: list[WholeWeight]) -> dict[Holder, WholeWeight]:
    inside = set(modules_in(unit)) if weights else set()
    return {holder: weight for weight in weights for holder in weight.holders if holder[0] in inside}
