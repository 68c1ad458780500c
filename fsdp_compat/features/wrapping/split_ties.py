"""Notices when two units take one trainable parameter, which unties it."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdp_compat.engine.errors import FsdpCompatError, error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.process_groups import Peers, common_peers, peers_of
from fsdp_compat.fsdp.sharded_model import ShardedModel
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import is_flattened, local_part
from fsdp_compat.fsdp.units import Holder, is_of_unit_class, plain_name
from fsdp_compat.fsdp.weights.index import Layout, Weight
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

_WeakHolder = tuple["weakref.ref[nn.Module]", str]

ID = "split-tie-error"
_WAYS_OUT = {1: "pass an auto_wrap_policy instead", 2: "pass their modules to one fully_shard call as a list"}
_IF_MEANT = f"If they are meant to part, set FSDP_COMPAT_DISABLE={ID}."


@dataclasses.dataclass(eq=False)
class Split:
    holders: tuple[_WeakHolder, _WeakHolder]  # in the order in which units came for them
    has_copies: bool  # FSDP1 with `use_orig_params` makes none, and leaves the second holder the first one's shard
    trained: weakref.WeakValueDictionary[int, Copy] = dataclasses.field(default_factory=weakref.WeakValueDictionary)
    has_differed: bool = False


_taken = TensorTable()  # for each parameter, the holders from which a unit took it
_splits: list[Split] = []


def own_parameters(unit: nn.Module) -> dict[Holder, nn.Parameter]:
    """Return the parameters that are held in a module and outside the units nested in it."""
    held = {}
    for module in own_modules(unit):
        if module._parameters and (module is unit or not is_of_unit_class(module)):
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    held[module, name] = parameter
    return held


def record_taken(parameter: nn.Parameter, holder: Holder) -> None:
    if parameter.requires_grad:
        _taken.setdefault(parameter, []).append((weakref.ref(holder[0]), holder[1]))


def check(parameter: nn.Parameter, holder: Holder) -> None:
    """Record a split if an earlier unit took the parameter, and not from this holder."""
    if earlier := _taken.get(parameter):
        here = weakref.ref(holder[0]), holder[1]
        if here not in earlier:
            _splits.append(Split((earlier[0], here), has_copies=not is_flattened(parameter)))


def guard_second_holders(model: ShardedModel) -> list[Any]:
    """Hook the modules that hold another unit's shard, and return the handles. One that never runs does no harm."""
    splits = [split for split in _live_splits() if not split.has_copies]
    paths = {module: path for path, module in model.module.named_modules()} if splits else {}
    handles = []
    for split in [split for split in splits if all(holder() in paths for holder, _ in split.holders)]:
        names = [plain_name(f"{paths[holder()]}.{name}".lstrip(".")) for holder, name in split.holders]
        second: Any = split.holders[1][0]()
        handles.append(second.register_forward_pre_hook(functools.partial(_before_reading_a_shard, names)))
    return handles


def _before_reading_a_shard(names: list[str], *_: Any) -> None:
    if torch.is_grad_enabled():  # an evaluation may run inside `summon_full_params`
        raise _split_in_one_model(names, fsdp=1)


def copies_in(model: ShardedModel) -> list[Copy]:
    """Call it after the model's first backward pass. By then a script may have frozen a copy."""
    splits = [split for split in _live_splits() if split.has_copies]
    modules = set(model.module.modules()) if splits else set()
    sides = [(split, side) for split in splits for side in (0, 1) if split.holders[side][0]() in modules]
    if not sides:
        return []
    trainable = [weight for weight in Layout(model.module).weights if weight.trainable]
    weights = {(weakref.ref(module), name): weight for weight in trainable for module, name in weight.holders}
    found = [(split, side, weights.get(split.holders[side])) for split, side in sides]
    return [Copy(split, side, model, weight) for split, side, weight in found if weight]


class Copy:
    """One of the two weights that a tie has become. A script may keep them equal itself, or train only one."""

    def __init__(self, split: Split, side: int, model: ShardedModel, weight: Weight) -> None:
        self.split, self.side, self.model, self.weight = split, side, model, weight
        self.at_start = self._magnitude()
        split.trained[side] = self

    @property
    def is_settled(self) -> bool:
        return self.split not in _splits

    def compare(self) -> None:
        """This is a collective. A script may even the copies out after both models' steps, so once is no fault."""
        other = self.split.trained.get(1 - self.side)
        if other is None or self.is_settled:
            return
        peers = common_peers([peers_of(copy.model.root) for copy in (self, other)])
        if not peers or not peers.can_talk():
            return
        way_out = f"This wrap splits the tie of {self.weight.name}, which the others may lack. {_IF_MEANT}"
        for group in peers.groups:
            wait_for_all_ranks("The comparison of a split tie", way_out, group)
        (start, now), (other_start, other_now) = self._mean_magnitudes(peers), other._mean_magnitudes(peers)
        updates = abs(now - start), abs(other_now - other_start)
        if min(updates) <= 1e-9 * start:  # one has yet to be trained
            return
        if math.isclose(now, other_now, abs_tol=1e-3 * max(updates)):  # two layouts may round an update differently
            _splits.remove(self.split)
            return
        if self.split.has_differed:
            raise _trained_apart(self.split.trained[0], self.split.trained[1])
        self.split.has_differed = True

    def _magnitude(self) -> tuple[float, int]:
        own = local_part(self.weight.part().local).detach()
        return own.abs().sum(dtype=torch.float64).item(), own.numel()

    def _mean_magnitudes(self, peers: Peers) -> list[float]:
        """They are those at the start and now, and do not depend on how the copy is sharded."""
        totals = torch.tensor([self.at_start, self._magnitude()], dtype=torch.float64, device=peers.device)
        for group in peers.groups:
            dist.all_reduce(totals, group=group)
        return (totals[:, 0] / totals[:, 1]).tolist()


def _live_splits() -> list[Split]:
    _splits[:] = [split for split in _splits if all(holder() is not None for holder, _ in split.holders)]
    return _splits


def _trained_apart(first: Copy, second: Copy) -> FsdpCompatError:
    names = [first.weight.name, second.weight.name]
    if first.model is second.model:
        return _split_in_one_model(names, first.model.fsdp)
    note(ID, f"two models train {names[0]}")
    return FsdpCompatError(
        f"{names[0]} of one sharded model and {names[1]} of another were one trainable parameter, and FSDP is "
        "training it as two. Put both models in one module, and shard that as the root that holds the parameter. "
        f"{_IF_MEANT}"
    )


def _split_in_one_model(names: list[str], fsdp: int) -> FsdpCompatError:
    note(ID, f"the tie of {names[0]} is split")
    return error_like(
        ValueError,  # as newer torch raises
        f"{names[0]} and {names[1]} are one trainable parameter, and this wrap puts them in different FSDP units, "
        f"which cannot train them as one. Leave both to a unit that contains both, or {_WAYS_OUT[fsdp]}. {_IF_MEANT}",
    )
