"""Notices when two units take one trainable parameter, which unties it."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from fsdp_compat.engine.errors import FsdpCompatError, error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.param_groups import shard_behind, shards_of
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.sharded_model import ShardedModel
from fsdp_compat.fsdp.states import UnitState, device_of, fsdp_version
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import is_dtensor, local_part
from fsdp_compat.fsdp.units import Holder, is_of_unit_class, plain_name
from fsdp_compat.ranks.votes import largest

_WeakHolder = tuple["weakref.ref[nn.Module]", str]

_IF_MEANT = "If they are meant to part, set FSDP_COMPAT_DISABLE=split-tie-error."
_taken = TensorTable()  # for each parameter, the holders from which a unit took it
_splits: list[tuple[_WeakHolder, _WeakHolder]] = []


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
            _splits.append((earlier[0], here))


def refuse_splits(root: nn.Module, way_out: str) -> None:
    """Call it as training begins. By then a script may have tied the two shards again, or frozen both."""
    _splits[:] = [split for split in _splits if all(holder() is not None for holder, _ in split)]
    paths = {module: path for path, module in root.named_modules()} if _splits else {}
    for split in [split for split in _splits if all(held() in paths for held, _ in split)]:
        first, second = (shard_behind(root, held(), name) for held, name in split)
        if (first is second and hasattr(first, "placements")) or not (first.requires_grad or second.requires_grad):
            _splits.remove(split)
            continue
        names = [plain_name(f"{paths[held()]}.{name}".lstrip(".")) for held, name in split]
        note("split-tie-error", f"the tie of {names[0]} is split")
        raise error_like(
            ValueError,  # as newer torch raises
            f"{names[0]} and {names[1]} are one trainable parameter, and this wrap puts them in different FSDP "
            f"units, which would train them apart. Leave both to a unit that contains both, or {way_out}. {_IF_MEANT}",
        )


def has_splits() -> bool:
    return bool(_splits)


def refuse_shared(models: list[ShardedModel], held: set[Any]) -> None:
    """Call it ahead of a step, with the models that have had a backward pass and all that the optimizers hold."""
    trained = [model for model in models if any(shard in held for group in model.groups for shard in shards_of(group))]
    roots = {model.module: model.root for model in trained}
    places = {module: (model.module, path) for model in trained for path, module in model.module.named_modules()}
    for split in [split for split in _splits if all(holder() in places for holder, _ in split)]:
        sides = [(*places[holder()], holder(), name) for holder, name in split]
        first, second = (shard_behind(root, holder, name) for root, _, holder, name in sides)
        if sides[0][0] is sides[1][0] or not all(copy.requires_grad and copy in held for copy in (first, second)):
            continue
        if _step_alike(first, second, [roots[root] for root, *_ in sides]):
            _splits.remove(split)
            continue
        names = [plain_name(f"{path}.{name}".lstrip(".")) for _, path, _, name in sides]
        note("split-tie-error", f"two models train {names[0]}")
        raise FsdpCompatError(
            f"{names[0]} of one sharded model and {names[1]} of another were one trainable parameter, and FSDP would "
            "train it as two. Put both models in one module, and shard that as the root that holds the parameter. "
            f"{_IF_MEANT}"
        )


def _step_alike(first: Any, second: Any, roots: list[UnitState]) -> bool:
    """A script may have tied FSDP2's shards again, or add up their gradients itself as pipeline stages do."""
    if first is second:
        return True
    if (peers := _peers_of_both(first, second, roots)) is None:
        return False
    one, other = local_part(first.grad), local_part(second.grad)
    differ = one is None or other is None or not one.equal(other)
    holds_a_part = bool(first.numel() or second.numel())  # FSDP1 gives the other ranks no gradient
    return not largest(peers, [differ and holds_a_part])[0]


def _peers_of_both(first: Any, second: Any, roots: list[UnitState]) -> Peers | None:
    if is_dtensor(first) and is_dtensor(second) and first.device_mesh == second.device_mesh:
        return Peers(tuple(first.device_mesh.get_all_groups()), device_of(roots[0]))
    if all(fsdp_version(root) == 1 for root in roots) and peers_of(roots[0]) == peers_of(roots[1]):
        return peers_of(roots[0])
    return None
