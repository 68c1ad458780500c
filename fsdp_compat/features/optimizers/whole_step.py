"""Steps an optimizer on one whole parameter at a time. Between steps, state of the parameter's shape stays sharded.

Every rank keeps other state whole. Under FSDP1 that has a leading dimension of one, which tells it from a flat slice.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine import this_process, versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.features.optimizers import kinds
from fsdp_compat.features.optimizers.pairing import weights_of
from fsdp_compat.features.optimizers.table import record_of
from fsdp_compat.fsdp.optimizers import bare_step, held_by, is_stepped_in_backward, stand_in, take_settings
from fsdp_compat.fsdp.process_groups import Peers, fsdp1_peers
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.weights.flat_parameters import is_summoned
from fsdp_compat.fsdp.weights.index import Layout, Weight
from fsdp_compat.fsdp.weights.parts import FlatPart
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.ranks.meetings import agree
from fsdp_compat.ranks.votes import largest

ID = "whole-matrix-optimizers"


@dataclasses.dataclass
class Examined:
    """It stands for as long as the optimizer holds the same parameters."""

    held: list[int]  # their ids
    shards: dict[Any, Weight]  # those that it cannot step as they are
    last_vote: list[int] | None = None  # this rank's
    last_tally: list[int] = dataclasses.field(default_factory=list)

    def tally(self, peers: Peers, vote: list[int]) -> list[int]:
        """While no rank's vote changes the tally stands, and a meeting shows that without a wait for the device."""
        if 0 not in peers.shard_ranks():  # rank 0 may finish first, and take the store with it
            return largest(peers, vote)
        is_unchanged = vote == self.last_vote
        if not agree(peers, "whole step", is_unchanged, "Every rank must step this optimizer.") or not is_unchanged:
            self.last_vote, self.last_tally = vote, largest(peers, vote)
        return self.last_tally


def stepped_whole(optimizer: Optimizer, *layouts: Layout) -> dict[Any, Weight]:
    """Map each shard that this optimizer cannot step as it is to its weight. Raise if nothing can help it."""
    if not this_process.registry.is_on(ID) or not kinds.needs_whole_parameters(optimizer):
        return {}
    return _examined(optimizer, layouts).shards


def plan(optimizer: Optimizer) -> Callable[[], object] | None:
    shards = stepped_whole(optimizer)
    for parameter in [p for p, weight in shards.items() if weight.slot and is_summoned(weight.slot.unit)]:
        del shards[parameter]  # for good: the script steps it whole, so its state is whole too
    if any(weight.slot and is_stepped_in_backward(parameter) for parameter, weight in shards.items()):
        raise FsdpCompatError(
            f"{type(optimizer).__name__} needs whole parameters, which all ranks must gather. Inside the backward "
            "pass, FSDP1 steps it only on the ranks that hold a part. Step it after the backward pass, or if it is "
            f"meant to step on slices, set FSDP_COMPAT_DISABLE={ID}."
        )
    return functools.partial(_step, optimizer, shards) if shards else None


def as_held(weight: Weight, value: Any) -> Any:
    """Turn one process's state into what this rank keeps of it."""
    if not torch.is_tensor(value) or not value.dim():
        return value
    if tuple(value.shape) != weight.shape:
        return value[None] if weight.slot else value
    return weight.cut(value)


def is_whole(weight: Weight, held: Any) -> bool:
    """Does every rank keep all of this state tensor?"""
    return held.dim() != 1 if weight.slot else not is_dtensor(held)


def as_whole(weight: Weight, held: Any) -> Any:
    """This is a collective, unless `is_whole`."""
    if not torch.is_tensor(held) or not held.dim():
        return held
    if is_whole(weight, held):
        return held[0] if weight.slot else held
    return weight.state(held).gather()


def _examined(optimizer: Optimizer, layouts: tuple[Layout, ...] = ()) -> Examined:
    record, held = record_of(optimizer), list(map(id, held_by(optimizer)))
    if record.examined is None or record.examined.held != held:
        record.examined = Examined(held, _examine(optimizer, layouts))
    return record.examined


def _examine(optimizer: Optimizer, layouts: tuple[Layout, ...]) -> dict[Any, Weight]:
    weights = {p: held[0] for p, held in weights_of(optimizer, *layouts).items()}
    sliced = {p: weight for p, weight in weights.items() if weight.slot and weight.slot.is_flattened}
    if any(weight.slot and p is weight.slot.flat for p, weight in sliced.items()):
        raise FsdpCompatError(
            f"{type(optimizer).__name__} needs each parameter's shape or norm, and FSDP1 has given it flat parameters "
            "that each hold many. Set use_orig_params=True."
        )
    if sliced and kinds.declared(optimizer) == "values":  # a slice that holds all of a parameter will do
        return {p: weight for p, weight in sliced.items() if weight.slot and len(weight.slot.ranks) > 1}
    if sliced:
        return sliced
    if kinds.is_muon(optimizer) and not kinds.declared(optimizer):  # torch's Muon is right on other DTensors
        return {p: weight for p, weight in weights.items() if is_dtensor(p) and _is_too_short_for_muon(p)}
    return {p: weight for p, weight in weights.items() if is_dtensor(p)}


def _is_too_short_for_muon(shard: Any) -> bool:
    """Newer DTensors cannot cut an update along a dimension that is shorter than its number of ranks."""
    ranks = [1] * shard.ndim
    for size, placement in zip(shard.device_mesh.shape, shard.placements, strict=True):
        if hasattr(placement, "dim"):
            ranks[placement.dim] *= size
    is_short = any(length < count for length, count in zip(shard.shape, ranks, strict=True))
    return is_short and versions.matches(torch=versions.Range("2.12"))


def _step(optimizer: Optimizer, shards: dict[Any, Weight]) -> None:
    announce(ID, f"{type(optimizer).__name__} steps on whole parameters, gathered one at a time, and not on shards")
    others = {parameter: parameter for parameter in held_by(optimizer) if parameter not in shards}
    stepped = stand_in(optimizer, others)
    stepped.state.update({parameter: optimizer.state[parameter] for parameter in others})
    bare_step(kinds.updating_class(optimizer), stepped)
    for weight in _with_gradient(optimizer, shards):
        stepped = _step_one(optimizer, weight)
    take_settings(optimizer, stepped)


def _step_one(optimizer: Optimizer, weight: Weight) -> Any:
    parameter = weight.tensor
    with torch.no_grad():
        part = weight.part()
        whole = torch.nn.Parameter(part.gather())
        vars(whole).update({name: value for name, value in vars(parameter).items() if not name.startswith("_")})
        if isinstance(part, FlatPart):
            own = part.local.new_zeros(part.local.shape) if parameter.grad is None else parameter.grad
            whole.grad = dataclasses.replace(part, local=own.to(whole.dtype)).gather()
        else:
            whole.grad = weight.state(parameter.grad).gather()
        held = optimizer.state[parameter]
        state = {key: as_whole(weight, held[key]) for key in sorted(held)}
    alone = stand_in(optimizer, {parameter: whole})
    alone.state[whole] = _factored(state) if whole.dim() > 1 and kinds.is_adafactor(optimizer) else state
    bare_step(kinds.updating_class(optimizer), alone)
    with torch.no_grad():
        part.fill(part.box.cut(whole.detach()))
        optimizer.state[parameter] = {key: as_held(weight, value) for key, value in alone.state[whole].items()}
    whole.data, whole.grad = whole.new_empty(0), None
    alone.state.pop(whole)
    return alone


def _with_gradient(optimizer: Optimizer, shards: dict[Any, Weight]) -> list[Weight]:
    """FSDP1 gives no gradient, and torch's loader no state, to a rank that holds nothing of a parameter."""
    weights = list(shards.values())
    if not (slot := weights[0].slot):
        return [weight for weight in weights if weight.tensor.grad is not None]
    peers, count = fsdp1_peers(slot.unit).within_replica(), len(weights)
    sizes = [len(optimizer.state.get(parameter, ())) for parameter in shards]
    vote = [*(p.grad is not None for p in shards), *sizes, *(-size for size in sizes)]
    tally = _examined(optimizer).tally(peers, vote)
    for parameter, most, fewest in zip(shards, tally[count:], tally[2 * count :], strict=False):
        if most != -fewest:
            _share_state(optimizer.state[parameter], parameter, peers)
    return [weight for weight, has_gradient in zip(weights, tally, strict=False) if has_gradient]


def _share_state(state: dict[str, Any], parameter: Tensor, peers: Peers) -> None:
    def to_send(value: Any) -> Any:
        return (value[:0] if value.dim() == 1 else value).to("cpu", copy=True) if torch.is_tensor(value) else value

    offered = from_every_rank({key: to_send(value) for key, value in state.items()}, peers.groups[0], peers.device)
    for key, value in max(offered, key=len).items():
        state.setdefault(key, value.to(peers.device) if torch.is_tensor(value) and value.dim() else value)


def _factored(state: dict[str, Any]) -> dict[str, Any]:
    """A run that stepped on slices has saved one moment for each element. Their means are the factors."""
    if (moments := state.pop("exp_avg_sq", None)) is not None:
        state.update(exp_avg_sq_row=moments.mean(-1), exp_avg_sq_col=moments.mean(-2))
    if (moments := state.pop("variance", None)) is not None:
        state.update(row_var=moments.mean(-1, keepdim=True), col_var=moments.mean(-2, keepdim=True))
    return state
