"""Points an optimizer, and its state, from the parameters that sharding has replaced to the shards."""

from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.features.optimizers import late_masters, old_parameters
from fsdp_compat.features.optimizers.kinds import has_own_step
from fsdp_compat.features.optimizers.step_hooks import hook_step, unhook_step
from fsdp_compat.features.optimizers.table import record_of, undecided_optimizers
from fsdp_compat.fsdp.optimizers import around_closure, held_by
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.tensors import edits_of, is_dtensor, is_shard
from fsdp_compat.fsdp.weights.flat_parameters import is_summoned
from fsdp_compat.fsdp.weights.index import Layout, Weight, outside_autograd

ID = "early-optimizer"


class Undecided:
    """The optimizer's first step will show whether the script sees to it by itself. That takes no collective."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.is_decided = self.missed_zero_grad = False
        self.edits: list[int] | None = None  # of its parameters, ahead of a `step` of the user's own
        before, after = map(torch.compiler.disable, (self.before_step, self.after_step))
        hook_step(ID, optimizer, before, after, is_outermost=True)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        def decide_after(closure: Any, /, *args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self.decide(optimizer)
            return loss

        # Such a step may fetch the shards' gradients itself.
        if has_own_step(optimizer) and not self.is_decided and not all(map(is_shard, held_by(optimizer))):
            self.edits = list(map(edits_of, held_by(optimizer)))
            return None
        self.decide(optimizer)
        return None if self.is_decided else around_closure(decide_after, args, kwargs)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.edits is None or self.is_decided:
            return
        self.is_decided, found = True, _weights_behind(optimizer, _all_weights())
        stale = _stale(optimizer, found)
        is_idle = self.edits == list(map(edits_of, held_by(optimizer))) and all(p.grad is None for p in stale)
        if stale and is_idle and _has_gradients(found):
            _refuse("its step has changed nothing", "Make it after the sharding")

    def decide(self, optimizer: Optimizer) -> None:
        if self.is_decided:
            return
        found = _weights_behind(optimizer, _all_weights())
        if any(p.grad is not None for p in _stale(optimizer, found)) or any(map(_is_summoned, found.values())):
            self.is_decided = True  # master weights, or a step on whole ones
        elif self.missed_zero_grad and _stale(optimizer, found):
            _refuse("its zero_grad has missed the shards' gradients", "Make it after the sharding")
        elif not _stale(optimizer, found) or _has_gradients(found):
            late_masters.watch(optimizer, _stale(optimizer, found))
            follow(optimizer)

    def note_zero_grad(self, optimizer: Optimizer) -> None:
        if not self.is_decided:
            found = _weights_behind(optimizer, _all_weights())
            self.missed_zero_grad = bool(_stale(optimizer, found)) and _has_gradients(found)


def release_those_of_shards() -> None:
    """FSDP1 with `use_orig_params` keeps the parameter objects, so an optimizer with no state has nothing to follow."""
    for optimizer, undecided in undecided_optimizers():
        if not optimizer.state and all(map(is_shard, held_by(optimizer))):
            undecided.is_decided = True


def tidy_up() -> None:
    """Call it ahead of a forward pass. After a `zero_grad` with no step, the gradients were meant to be dropped."""
    for optimizer, undecided in undecided_optimizers():
        if undecided.missed_zero_grad and not undecided.is_decided:
            found, undecided.missed_zero_grad = _weights_behind(optimizer, _all_weights()), False
            if _has_gradients(found) and all(p.grad is None for p in _stale(optimizer, found)):
                follow(optimizer)
                for weight in found.values():
                    weight.tensor.grad = None
        if undecided.is_decided:
            release(optimizer)


def release(optimizer: Optimizer) -> None:
    unhook_step(ID, optimizer)
    record = record_of(optimizer)
    record.is_early, record.undecided = False, None


def follow(optimizer: Optimizer) -> None:
    undecided = record_of(optimizer).undecided
    if (undecided and undecided.is_decided) or (not optimizer.state and all(map(is_shard, held_by(optimizer)))):
        found, weights = {}, []
    else:
        found = _weights_behind(optimizer, weights := _all_weights())
    # One that has a gradient is in use, though not by this model.
    found = {p: weight for p, weight in found.items() if p is weight.tensor or p.grad is None}
    if stale := _stale(optimizer, found):
        if problem := _flat_problem(optimizer, found, weights):
            if undecided:
                _refuse(problem, "Set use_orig_params=True")
            return  # it may never be stepped
        _swap(optimizer, {p: found[p].tensor for p in stale})
        announce(ID, "an optimizer that was made before sharding steps the shards that replaced its parameters")
    with outside_autograd():
        for parameter, weight in found.items():
            _move_state(optimizer, parameter, weight)
    if undecided:
        undecided.is_decided = True


def _all_weights() -> list[Weight]:
    return [weight for unit in outermost_units() for weight in Layout(unit).weights]


def _weights_behind(optimizer: Optimizer, weights: list[Weight]) -> dict[Any, Weight]:
    by_place = {place: weight for weight in weights for place in weight.holders if is_shard(weight.tensor)}
    known = [*held_by(optimizer), *filter(torch.is_tensor, optimizer.state)]
    return {p: weight for p in known if (weight := by_place.get(old_parameters.place_of(p)))}


def _stale(optimizer: Optimizer, found: dict[Any, Weight]) -> list[Any]:
    return [p for p in held_by(optimizer) if p in found and p is not found[p].tensor]


def _has_gradients(found: dict[Any, Weight]) -> bool:
    """The flat parameter has one also on a rank that holds nothing of the weight."""
    return any((weight.slot.flat if weight.slot else weight.tensor).grad is not None for weight in found.values())


def _is_summoned(weight: Weight) -> bool:
    return weight.slot is not None and is_summoned(weight.slot.unit)


def _flat_problem(optimizer: Optimizer, found: dict[Any, Weight], weights: list[Weight]) -> str | None:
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


def _refuse(problem: str, way_out: str) -> None:
    raise FsdpCompatError(
        f"This optimizer was made before the model was sharded, and cannot train it: {problem}. {way_out}. "
        f"If the script sees to the shards itself, set FSDP_COMPAT_DISABLE={ID}."
    )


def _swap(optimizer: Optimizer, shards: dict[Any, Any]) -> None:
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


def _move_state(optimizer: Optimizer, old: Any, weight: Weight) -> None:
    if old not in optimizer.state:
        return
    shard = weight.tensor
    before = dict(optimizer.state.pop(old))
    state = optimizer.state[shard]
    on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    for key, value in before.items():
        if key == "step" and torch.is_tensor(value) and not on_device and not value.is_meta:
            value = value.cpu()  # accelerate moves it to the device, where each read would stall the host
        is_whole = torch.is_tensor(value) and not is_dtensor(value) and tuple(value.shape) == weight.shape
        if not is_whole or (not weight.shape and key == "step") or (old is shard and value.shape == shard.shape):
            state.setdefault(key, value)
            continue
        note(ID, "state that an optimizer had before sharding is cut as its parameters are")
        if key not in state:
            state[key] = torch.zeros_like(shard, dtype=value.dtype)
        if not value.is_meta:
            part = weight.state(state[key])
            part.fill(part.box.cut(value))
