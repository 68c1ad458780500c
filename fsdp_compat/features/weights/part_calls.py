"""Decides whether a call of a part of a sharded model needs FSDP, and runs it inside the units that it needs.

A call that finds whole and current weights, or the user's own, runs as it is, so one rank may still make it alone.
"""

import functools
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.features.generate.left_gathered import LeftGathered
from fsdp_compat.fsdp.owners import states_around, unit_around, units_around
from fsdp_compat.fsdp.param_groups import has_shards, holders_of, is_gathered, shards_of
from fsdp_compat.fsdp.passes import late_hooks, unit_calls
from fsdp_compat.fsdp.passes.unit_calls import INTERCEPTOR, Interceptor
from fsdp_compat.fsdp.process_groups import fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import (
    NEEDS_NO_GATHER,
    fsdp_version,
    is_in_use,
    modules_of,
    param_groups,
    runs_on_copy,
    stage_of,
    state_of,
)
from fsdp_compat.fsdp.tensors import is_dtensor, is_in_backward, replicates_implicitly
from fsdp_compat.fsdp.units import class_name, is_unit, units
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

ID = "call-a-part"


class WholePasses(Handler):
    """A pass of the whole model runs without the interceptors, so it is no slower and torch.compile never sees them."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        tables: list[Any] = [vars(module) for module in model.module.modules()]
        self.interceptors = [(t, t[INTERCEPTOR]) for t in tables if isinstance(t.get(INTERCEPTOR), Interceptor)]
        self.awaits_backward = False
        self.has_whole_root = not all(map(has_shards, param_groups(self.root)))  # FSDP1's NO_SHARD

    def take_off(self, *args: Any, **kwargs: Any) -> None:
        for attributes, interceptor in self.interceptors:
            if attributes.get(INTERCEPTOR) is interceptor:
                attributes[INTERCEPTOR] = None

    forward_begun = take_off

    def after_forward(self) -> None:
        import torch

        self.awaits_backward |= torch.is_grad_enabled() and not runs_on_copy(self.root)
        if not is_in_backward():
            self.put_back()

    def backward_begun(self) -> None:
        if self.has_whole_root:
            unit_calls.wait_for_readers(self.root)
        if self.awaits_backward:
            self.awaits_backward = False
            self.take_off()

    def after_backward(self) -> None:
        self.awaits_backward = False
        self.put_back()

    def put_back(self) -> None:
        for attributes, interceptor in self.interceptors:
            if attributes.get(INTERCEPTOR) is None:
                attributes[INTERCEPTOR] = interceptor

    def close(self) -> None:
        if self.model.fsdp == 1:
            for handle in self.model.groups:
                unit_calls.drop_views(handle)


def call_part(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if (owner := unit_around(module)) is None or is_in_use(state_of(owner)):  # as all through `generate`
        return unit_calls.call_plainly(module, *args, **kwargs)
    import torch

    call = functools.partial(unit_calls.call_plainly, module)
    around = [unit for unit in units_around(module) if unit is not module]
    states = list(map(state_of, around))
    if any(is_in_use(state) or stage_of(state) != "IDLE" for state in states) or is_in_backward():
        return call(*args, **kwargs)
    root, inside = states[-1], set(module.modules())
    owners = [unit for unit in around if _groups_with(unit, inside)]
    groups = [group for unit in owners for group in _groups_with(unit, inside)]
    nested = [group for unit in units(module) for group in param_groups(state_of(unit))]
    trains = torch.is_grad_enabled() and any(s.requires_grad for group in groups + nested for s in shards_of(group))
    is_whole = all(map(unit_calls.has_whole_weights, groups))
    is_read = isinstance(module, torch.nn.utils.parametrize.ParametrizationList)  # of `layer.weight`
    computes_on_shards = not is_whole and fsdp_version(root) == 2 and (is_read or replicates_implicitly())
    if computes_on_shards or any(map(is_dtensor, args)) or not (groups or _needs_root(root, nested, trains)):
        return call(*args, **kwargs)
    if any(unit_calls.holds_other_weights(group, inside, unit_calls.is_unused(root)) for group in groups):
        return call(*args, **kwargs)
    left, passes = LeftGathered.of(root), WholePasses.of(root)
    if is_whole and (not nested or is_unit(module)) and not (groups and left and left.is_stale()):
        if not trains:
            return call(*args, **kwargs)
        # FSDP1 reduces only weights that a pass with gradients has hooked.
        if (passes and passes.awaits_backward) or (fsdp_version(root) == 2 and not unit_calls.is_unused(root)):
            output = call(*args, **kwargs)
            for tensor in late_hooks.tensors_in(output):
                late_hooks.begin_backward_at(tensor, states_around(around[0]), ID)
                if fsdp_version(root) == 2:
                    late_hooks.resume_backward_at(tensor, list(map(state_of, owners)), ID)
            return output
    is_local = not unit_calls.is_unused(root) and all(map(is_gathered, groups + nested))
    if not is_local and (sharded := next(filter(has_shards, groups + nested), None)):
        peers = fsdp1_peers(root) if fsdp_version(root) == 1 else fsdp2_peers(sharded)
        if peers:
            way_out = "Call it on every rank, or inside fsdp_compat.gathered(model), which all enter."
            wait_for_all_ranks(f"The part {class_name(module)}", way_out, peers.groups[0], often_alone=not trains)
    note(ID, "a call of a part runs as a pass of the units that hold its weights")
    for unit in around:
        if unit in owners or unit is around[-1]:
            call = functools.partial(unit_calls.call_in, unit, unit is around[-1], call)
    with overriding(root, {NEEDS_NO_GATHER: is_local}):
        return call(*args, **kwargs)


def _groups_with(unit: Any, modules: set[Module]) -> list[Any]:
    return [group for group in param_groups(state_of(unit)) if any(m in modules for m, _ in holders_of(group))]


def _needs_root(root: Any, nested: list[Any], trains: bool) -> bool:
    """For a part whose weights all lie in units of its own."""
    if fsdp_version(root) == 1:  # only the root ends a backward pass
        return trains and not unit_calls.is_unused(root)
    return not param_groups(root) and any(len(modules_of(group)) > 1 for group in nested)  # it ends such units
