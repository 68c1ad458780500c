"""Copies a sharded model into one sharded alike. It needs no collective, and holds one whole unit at a time."""

import copy
import functools
import sys
import types
from typing import Any

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.states import fsdp_version, modules_of, param_groups, state_of
from fsdp_compat.fsdp.targets import FSDP2
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import bare, is_checkpoint_wrapper, is_fsdp2, is_unit, recomputes, units
from fsdp_compat.fsdp.user_hooks import home_of
from fsdp_compat.fsdp.weights.index import Layout, outside_autograd
from fsdp_compat.fsdp.weights.unit_settings import copy_settings, refuse
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy

_MARKS = ("__composable_api", "_fsdp_use_orig_params", "_is_fsdp_", "_is_accelerate_prepared")


def sharded_copy(model: Module, memo: dict[int, Any]) -> Any:
    """`memo` is that of `copy.deepcopy`."""
    layout = Layout(model)
    unsharded = UnshardedCopy(layout, borrows=False)
    copies: dict[Any, Any] = dict(unsharded.pairs())
    for module in model.modules():
        memo[id(module)] = memo[id(copies[bare(module)])] = copies[bare(module)]
    for weight in layout.weights:
        for module, name in weight.holders:
            if weight.is_buffer:
                copies[module]._buffers[name] = weight.tensor
            else:
                copies[module]._parameters[name] = None  # until its unit is made, so that no other takes it
    for module, shell in copies.items():
        own = _without_fsdp(module, vars(shell))
        vars(shell).clear()
        vars(shell).update(copy.deepcopy(own, memo))

    by_holder = {holder: weight for weight in layout.weights for holder in weight.holders}
    ignored = dict.fromkeys(weight for weight in layout.weights if not weight.is_buffer)
    outermost = dict(copies)  # each module's copy, in the wrappers that it has so far
    states: dict[Any, Any] = {}
    with outside_autograd():
        for module in reversed(list(model.modules())):
            made = shell = outermost[bare(module)]
            if is_checkpoint_wrapper(module):
                made = _checkpointed(module, shell)
            if is_unit(module) and module is modules_of(state := state_of(module))[0]:
                holders = [holder for group in param_groups(state) for holder in holders_of(group)]
                for weight in dict.fromkeys(by_holder[holder] for holder in holders if holder in by_holder):
                    _put(copies, weight, torch.empty(weight.shape, dtype=weight.dtype, device=layout.device))
                    ignored.pop(weight, None)
                if fsdp_version(state) == 2:
                    _shard_fsdp2(state, [made, *(outermost[bare(other)] for other in modules_of(state)[1:])])
                else:
                    made = _wrap_fsdp1(state, shell)
                states[state] = state_of(made)
            if made is not shell:
                for parent in copies.values():
                    parent._modules.update({name: made for name, child in parent._modules.items() if child is shell})
            outermost[bare(module)] = made
        for weight in ignored:
            if weight.trainable:  # whatever keeps it alike on the ranks would not reach the copy
                refuse(f"FSDP ignores its trainable parameter {weight.name}")
            _put(copies, weight, weight.tensor.detach().clone())
            memo[id(weight.tensor)] = getattr(copies[weight.holders[0][0]], weight.holders[0][1])
        copy_settings(states, memo)
        for module, name in ((unit, name) for unit in units(model) for name in _forward_methods(unit)):
            _fsdp2().register_fsdp_forward_method(outermost[bare(module)], name)
        result = outermost[bare(model)]
        for old, new in _shards(model, result):
            new.copy_(old)
    memo[id(model)] = result
    return result


def _without_fsdp(module: Module, state: dict[str, Any]) -> dict[str, Any]:
    def is_fsdps(value: Any) -> bool:
        if value is state.get("_gradient_checkpointing_func"):  # transformers needs it, and a patch may have wrapped it
            return False
        home = home_of(value) if callable(value) else ""
        return home.startswith(("torch.distributed", "fsdp_compat.patches", "fsdp_compat.features"))

    own = {name: value for name, value in state.items() if not name.startswith(_MARKS) and not is_fsdps(value)}
    for name in [name for name in own if name.endswith("_hooks") and isinstance(own[name], dict)]:
        own[name] = type(vars(module)[name])((k, hook) for k, hook in vars(module)[name].items() if not is_fsdps(hook))
    for name in _forward_methods(module):
        own.pop(name, None)
    methods = {name: vars(module).get(name) for name in ("forward", "_original_forward")}  # accelerate's autocast
    return own | {name: method for name, method in methods.items() if isinstance(method, types.MethodType)}


def _forward_methods(module: Module) -> list[str]:
    """List those of `register_fsdp_forward_method`, whose copies would still call the original."""
    bound = {name: value for name, value in vars(module).items() if isinstance(value, types.MethodType)}
    inner = {name: getattr(method, "__wrapped__", None) for name, method in bound.items() if is_fsdp2(module)}
    return [name for name, method in inner.items() if getattr(method, "__self__", None) is module]


def _checkpointed(wrapper: Any, shell: Any) -> Any:
    made = checkpoint_wrapper(shell) if recomputes(wrapper) else offload_wrapper(shell)
    names = {"training", "checkpoint_impl", "checkpoint_fn"} & vars(wrapper).keys()
    vars(made).update({name: vars(wrapper)[name] for name in names})
    return made


def _put(copies: dict[Any, Any], weight: Any, data: Any) -> None:
    parameter = torch.nn.Parameter(data, weight.trainable)
    for module, name in weight.holders:
        table = copies[module]._parameters
        table.pop(name)  # FSDP1 flattens them in this order
        table[name] = parameter


def _wrap_fsdp1(unit: Any, shell: Any) -> Any:
    replicas = vars(unit).get("_inter_node_pg")
    names = ("sharding_strategy", "cpu_offload", "backward_prefetch", "mixed_precision", "forward_prefetch")
    wrapper = FSDP(
        shell,
        process_group=(unit.process_group, replicas) if replicas else unit.process_group,
        device_id=unit.compute_device,
        limit_all_gathers=unit.limit_all_gathers,
        use_orig_params=unit._use_orig_params,
        **{name: getattr(unit, name) for name in names},
    )
    wrapper.training = unit.training
    return wrapper


def _shard_fsdp2(state: Any, shells: list[Any]) -> None:
    shard = functools.partial(
        _fsdp2().fully_shard, shells if len(shells) > 1 else shells[0], mp_policy=state._mp_policy
    )
    groups = param_groups(state)
    if not groups:
        inner = (
            group for module in modules_of(state) for unit in units(module) for group in param_groups(state_of(unit))
        )
        shard(mesh=next((group.mesh_info.mesh for group in inner), None))
    else:
        group = groups[0]
        offload = {"offload_policy": group.offload_policy} if hasattr(group, "offload_policy") else {}
        shard(mesh=group.mesh_info.mesh, reshard_after_forward=group.post_forward_mesh_info is not None, **offload)


def _fsdp2() -> Any:
    return next(filter(None, map(sys.modules.get, FSDP2)))


def _shards(model: Module, made: Any) -> list[tuple[Any, Any]]:
    ours, theirs = ({weight.name: weight for weight in Layout(one).weights} for one in (model, made))
    return [(local_part(w.part().local), local_part(theirs[name].part().local)) for name, w in ours.items()]
