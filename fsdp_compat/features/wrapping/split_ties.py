"""Notices when two units take one trainable parameter, which unties it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_compat.engine.errors import error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.features.wrapping.module_tree import Slot
from fsdp_compat.fsdp.param_groups import shard_behind
from fsdp_compat.fsdp.units import is_of_unit_class, plain_name

_WeakSlot = tuple["weakref.ref[nn.Module]", str]

_claims = WeakIdKeyDictionary()  # a parameter -> the slots in which a unit took it
_splits: list[tuple[_WeakSlot, _WeakSlot]] = []


def own_slots(unit: nn.Module) -> Iterator[tuple[Slot, nn.Parameter]]:
    """The parameters that are held in a module and outside the units nested in it."""
    seen, stack = {unit}, [unit]
    while stack:
        module = stack.pop()
        yield from (((module, name), tensor) for name, tensor in module._parameters.items() if tensor is not None)
        children = [child for child in module.children() if child not in seen and not is_of_unit_class(child)]
        seen.update(children)
        stack += children


def claim(parameter: nn.Parameter, slots: Iterable[Slot]) -> None:
    """Record that a unit took the parameter in these slots."""
    if parameter.requires_grad:
        _claims.setdefault(parameter, []).extend((weakref.ref(module), name) for module, name in slots)


def check(parameter: nn.Parameter, slot: Slot) -> None:
    """Record a split if an earlier unit took the parameter, and not from this slot."""
    earlier, here = _claims.get(parameter), (weakref.ref(slot[0]), slot[1])
    if earlier and here not in earlier:
        _splits.append((earlier[0], here))


def refuse_splits(root: nn.Module, way_out: str) -> None:
    """Call as training begins. By then a script may have tied the two shards again, or frozen both."""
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
