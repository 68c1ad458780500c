"""Points an optimizer, and its state, from the parameters that sharding has replaced to the shards."""

import functools
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import announce
from fsdp_compat.features import replaced
from fsdp_compat.fsdp.layout import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.tensors import is_dtensor, is_shard


def follow_to_shards(optimizers: list[Any], model: Any, patch_id: str) -> list[Any]:
    """Returns the optimizers that have nothing left to follow. Holds no collective."""
    done = [one for one in optimizers if not one.state and all(map(is_shard, held_by(one)))]
    if not (suspects := [one for one in optimizers if one not in done]):
        return done
    weights = Layout(model).weights
    by_place = {(id(module), name): weight for weight in weights for module, name in weight.holders}
    for optimizer in suspects:
        known = [*held_by(optimizer), *filter(torch.is_tensor, optimizer.state)]
        found = {p: weight for p in known if (weight := by_place.get(replaced.place_of(p))) and is_shard(weight.tensor)}
        # One that has a gradient is in use, though not by this model.
        found = {p: weight for p, weight in found.items() if p is weight.tensor or p.grad is None}
        if stale := [p for p in held_by(optimizer) if p in found and p is not found[p].tensor]:
            if problem := _flat_problem(optimizer, found, weights):
                optimizer.register_step_pre_hook(functools.partial(_refuse, problem))  # it may never be used
                continue
            _swap(optimizer, {p: found[p].tensor for p in stale})
            announce(
                patch_id, "an optimizer that was made before sharding steps the shards that replaced its parameters"
            )
        with outside_autograd():
            for parameter, weight in found.items():
                _move_state(optimizer, parameter, weight)
        if {weight.tensor for weight in weights}.issuperset(held_by(optimizer)):
            done.append(optimizer)
    return done


def _flat_problem(optimizer: Any, found: dict[Any, Weight], weights: list[Weight]) -> str | None:
    """A flat parameter is stepped as one, so all its weights must be in one group."""
    group_of = {found[p]: at for at, group in enumerate(optimizer.param_groups) for p in group["params"] if p in found}
    first: dict[Any, Weight] = {}
    for weight in weights:
        other = first.setdefault(weight.tensor, weight)
        if weight.trainable and group_of.get(weight) != group_of.get(other):
            return (
                f"FSDP1 has flattened {other.name} and {weight.name} into one, and it does not hold them in one group"
            )
    return None


def _refuse(problem: str, *_: Any) -> None:
    raise FsdpCompatError(
        f"This optimizer was made before the model was sharded, and cannot train it: {problem}. "
        "Set use_orig_params=True."
    )


def _swap(optimizer: Any, shards: dict[Any, Any]) -> None:
    seen: set[Any] = set()
    for group in optimizer.param_groups:
        kept = {}
        for position, parameter in enumerate(group["params"]):
            if (shard := shards.get(parameter, parameter)) not in seen:
                seen.add(shard)
                kept[position] = shard
        group["params"][:] = kept.values()
        if "param_names" in group:
            group["param_names"] = [group["param_names"][position] for position in kept]


def _move_state(optimizer: Any, old: Any, weight: Weight) -> None:
    if old not in optimizer.state:
        return
    shard = weight.tensor
    before = dict(optimizer.state.pop(old))
    state = optimizer.state[shard]
    for key, value in before.items():
        is_whole = torch.is_tensor(value) and not is_dtensor(value) and tuple(value.shape) == weight.shape
        if not is_whole or (not weight.shape and key == "step") or (old is shard and value.shape == shard.shape):
            state.setdefault(key, value)
            continue
        if key not in state:
            state[key] = torch.zeros_like(shard, dtype=value.dtype)
        if not value.is_meta:
            part = weight.state(state[key])
            part.fill(part.box.cut(value))
