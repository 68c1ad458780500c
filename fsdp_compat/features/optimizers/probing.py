"""Finds out whether an optimizer's update of one element depends on others, by running it on small made-up tensors."""

import enum
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from fsdp_compat.features.optimizers.rehearsal import Rehearsal, one_by_one
from fsdp_compat.fsdp.optimizers import settings_of
from fsdp_compat.fsdp.peers import Peers
from fsdp_compat.fsdp.tensors import local_part, sharded_like

_KNOWN = ("torch.", "bitsandbytes.", "torchao.", "schedulefree.", "transformers.")
_BEYOND_ONE_ELEMENT = {"norm", "vector_norm", "mean", "sum", "dot", "std", "var", "mm", "matmul"}
_BEYOND_ONE_ELEMENT |= {"T", "mT", "t", "transpose", "linalg", "einsum", "amax", "dim", "ndim"}
_HALF_PRECISION = {"bfloat16", "float16", "half"}
_ROWS = 130  # some optimizers factor no matrix below 128 by 128


class Reach(enum.Enum):
    ELEMENT = enum.auto()  # or unknown, or it deals with shards itself
    VALUES = enum.auto()  # all of one parameter's, in any shape
    PARAMETER = enum.auto()
    MODEL = enum.auto()


def is_library_class(optimizer: Any, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith(_KNOWN) for base in type(optimizer).__mro__)


def limits_update_norm(optimizer: Any) -> bool:
    """As bitsandbytes' LAMB and LARS do."""
    return is_library_class(optimizer, "Optimizer8bit") and optimizer.args.max_unorm > 0


def may_reach_further(optimizer: Any) -> bool:
    """From its class alone. The probe runs the user's own code, so it is kept for code that names such an operation."""
    return is_library_class(optimizer, "Adafactor", "Muon", "Optimizer8bit") or not _BEYOND_ONE_ELEMENT.isdisjoint(
        name.removeprefix("_foreach_") for name in _own_names(optimizer)
    )


def reach_of(optimizer: Any, dimensions: dict[Any, int], device: Any) -> Reach:
    """`dimensions` has the number that each parameter has on one process. The answer is the same on every rank."""
    if is_library_class(optimizer, "Adafactor", "Muon") or limits_update_norm(optimizer):
        return Reach.PARAMETER
    # One that holds a model or another optimizer would step the real weights.
    if is_library_class(optimizer, "Optimizer8bit") or not may_reach_further(optimizer):
        return Reach.ELEMENT
    if not _is_plain(settings_of(optimizer)):
        return Reach.ELEMENT
    update = Rehearsal(optimizer, dimensions, device, _ROWS, scales=(1.0, 10.0, 0.1)).update
    if (whole := update()) is None or not _agree(whole, update(seed=1)):
        return Reach.ELEMENT
    if _agree(whole, update(cut=_in_two)):
        return Reach.ELEMENT
    if not _agree(whole, update(way=one_by_one)):
        return Reach.MODEL
    return Reach.VALUES if _agree(whole, update(cut=lambda tensor: [tensor.flatten()])) else Reach.PARAMETER


def reach_past_dtensors(optimizer: Any, shards: list[Any], device: Any) -> Reach:
    """As `reach_of`, but ELEMENT too where DTensors give the optimizer one process's update. A collective.

    They may take one rank's part of a norm or a sum for the whole, or refuse to change it in place.
    """
    mesh, placements = shards[0].device_mesh, shards[0].placements
    shards = [shard for shard in shards if (shard.device_mesh, shard.placements) == (mesh, placements)]
    if is_library_class(optimizer, "Muon") or [place.dim for place in placements if not place.is_replicate()] != [0]:
        return Reach.ELEMENT
    dimensions, count = {shard: shard.dim() for shard in shards}, mesh.size(mesh.ndim - 1)
    if (reach := reach_of(optimizer, dimensions, device)) is Reach.ELEMENT:
        return reach
    rows = count * -(-_ROWS // count) - any(shard.shape[0] % count for shard in shards)  # uneven if the real ones are
    # Gradients start small, so that an epsilon counts for as much as it may in a real job.
    update = Rehearsal(optimizer, dimensions, device, rows, scales=(1e-4, 1e-2, 1.0)).update
    if (whole := update()) is None:
        return Reach.ELEMENT
    sharded = update(cut=lambda tensor: [sharded_like(tensor, shards[0])], may_talk=True)
    tolerance = 1e-3 if _HALF_PRECISION.isdisjoint(_own_names(optimizer)) else 0.1
    pairs = zip(whole, sharded or (), strict=False)
    differs = sharded is None or not all(
        _agree([local_part(sharded_like(wanted, shards[0]))], [local_part(got)], tolerance) for wanted, got in pairs
    )
    peers = Peers(tuple(map(mesh.get_group, range(mesh.ndim))), device)
    return reach if peers.can_talk() and peers.largest([differs])[0] else Reach.ELEMENT


def _own_names(optimizer: Any) -> Iterator[str]:
    own = [base for base in type(optimizer).__mro__[:-1] if not base.__module__.startswith(_KNOWN)]
    return _names_in([function for base in own for function in vars(base).values()], set())


def _names_in(functions: list[Any], seen: set[CodeType]) -> Iterator[str]:
    """Those of these functions, and of the functions of their own modules that they call."""
    for found in functions:
        function = getattr(found, "__func__", found) if isinstance(found, staticmethod | classmethod) else found
        if not isinstance(function, FunctionType) or not isinstance(function := inspect.unwrap(function), FunctionType):
            continue
        codes = [function.__code__]
        while codes:
            if (code := codes.pop()) not in seen:
                seen.add(code)
                codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
                yield from code.co_names
                called = [function.__globals__.get(name) for name in code.co_names]
                own = [one for one in called if not (getattr(one, "__module__", None) or "").startswith(_KNOWN)]
                yield from _names_in(own, seen)


def _is_plain(value: Any) -> bool:
    import torch

    if isinstance(value, dict | SimpleNamespace):
        return _is_plain([*(value if isinstance(value, dict) else vars(value)).items()])
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    is_number = type(value) is torch.Tensor and value.numel() == 1
    return is_number or value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype | FunctionType)


def _in_two(whole: Any) -> list[Any]:
    return [part for part in whole.flatten().tensor_split([whole.numel() // 3]) if part.numel()]


def _agree(first: list[Any], second: list[Any] | None, tolerance: float = 1e-4) -> bool:
    import torch

    if second is None:
        return False
    wanted, got = (torch.cat([part.flatten() for part in parts]) for parts in (first, second))
    return bool((wanted - got).norm() <= tolerance * wanted.norm())
