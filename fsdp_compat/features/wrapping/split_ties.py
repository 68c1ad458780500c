"""Notices when two units take one trainable parameter, which unties it."""

from __future__ import annotations

import weakref

from torch import nn

from fsdp_compat.engine.errors import error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.param_groups import shard_behind
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.units import Holder, is_of_unit_class, plain_name

_WeakHolder = tuple["weakref.ref[nn.Module]", str]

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
            f"units, which would train them apart. Leave both to a unit that contains both, or {way_out}.",
        )
