"""Judges from a model's structure and what it declares how closely to watch for ranks that run different units."""

import enum
import zlib
from collections import UserDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.param_groups import own_size
from fsdp_compat.fsdp.units import bare, plain_name

_LIBRARIES = ("torch.", "transformers.", "peft.")


class Risk(enum.Enum):
    NONE = enum.auto()  # a transformers model that runs one chain of blocks
    UNKNOWN = enum.auto()  # one chain, whose code may skip blocks
    BY_INPUT = enum.auto()  # it may have towers, which run or not according to the arguments given
    DECLARED = enum.auto()  # the user has set `fsdp_skips_units`


class Survey(NamedTuple):
    risk: Risk
    side: list[bool]  # for each unit: does it lie off the model's longest chain of blocks?
    is_of_transformers: bool = False


def survey(root: Any, units: list[Any]) -> Survey:
    """`units` holds one module for each unit."""
    places = dict(_places(root))
    mine = [places.get(unit, _Place("", None, False)) for unit in units]
    chains: dict[str, list[int]] = {}  # the sizes of each one's units
    for unit, place in zip(units, mine, strict=True):
        if place.chain is not None:
            chains.setdefault(place.chain, []).append(own_size(unit))
    main = max(chains, key=lambda chain: sum(chains[chain]), default="")
    side = [place.chain != main and not _holds(place.path, main) for place in mine]
    if any(map(_says_it_skips, places)):
        return Survey(Risk.DECLARED, side)
    if _is_of_transformers(root, places, mine):
        return Survey(_risk_by_config(root, len(chains), any(place.is_nested for place in mine)), side, True)
    is_plain_chain = not any(side) and len(set(chains.get(main, ()))) == 1
    return Survey(Risk.UNKNOWN if is_plain_chain else Risk.BY_INPUT, side)


def fingerprint(args: Any, kwargs: Any) -> int:
    """Make a number that stands for which arguments are given and which flags are set, whatever the data."""
    return zlib.crc32(repr(sorted({*_given(dict(enumerate(args)), ""), *_given(kwargs, "")})).encode())


class _Place(NamedTuple):
    path: str
    chain: str | None  # the path of the outermost list above
    is_nested: bool  # it is in a row of like modules inside that list, as an expert is


def _places(root: Any) -> Iterator[tuple[Any, _Place]]:
    from torch import nn

    waiting, seen = [(root, _Place("", None, False))], set()
    while waiting:
        module, place = waiting.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield module, place
        _, chain, is_nested = place
        is_row = isinstance(module, (nn.ModuleList, nn.ModuleDict)) and len(module) > 1
        is_row = is_row and len({type(bare(child)) for child in module.children()}) == 1
        if chain is not None:
            is_nested |= is_row
        elif is_row or isinstance(module, (nn.ModuleList, nn.Sequential)):
            chain = place.path
        for key, child in module.named_children():
            waiting.append((child, _Place(plain_name(f"{place.path}.{key}").lstrip("."), chain, is_nested)))


def _is_of_transformers(root: Any, places: dict[Any, _Place], units: list[_Place]) -> bool:
    """Is it one of the library's models, in which no `forward` of the user's calls a unit?"""
    if not type(getattr(root, "config", None)).__module__.startswith("transformers.models."):
        return False
    above = {".".join(unit.path.split(".")[:depth]) for unit in units for depth in range(unit.path.count(".") + 1)}
    callers = {type(module) for module, place in places.items() if place.path in above}
    return all(getattr(caller.forward, "__module__", "").startswith(_LIBRARIES) for caller in callers)


def _risk_by_config(root: Any, chains: int, has_experts: bool) -> Risk:
    settings = vars(root.config)
    towers = [value for value in settings.values() if hasattr(value, "model_type")]
    if len(towers) > 1 or "vision_config" in settings or chains > 1 + bool(settings.get("is_encoder_decoder")):
        return Risk.BY_INPUT
    drops_layers = any(map(settings.get, ("layerdrop", "layer_drop", "encoder_layerdrop", "decoder_layerdrop")))
    has_adapters = len(getattr(root, "peft_config", ())) > 1
    return Risk.UNKNOWN if has_experts or drops_layers or has_adapters else Risk.NONE


def _says_it_skips(module: Module) -> bool:
    return bool(vars(module).get("fsdp_skips_units") or getattr(type(module), "fsdp_skips_units", False))


def _holds(path: str, inner: str) -> bool:
    return not path or f"{inner}.".startswith(f"{path}.")


def _given(value: Any, path: str, is_listed: bool = False) -> Iterator[str]:
    """Another mapping may load its entries as they are read. A flag in a list, or text in a dict, is data."""
    import torch

    if isinstance(value, dict | UserDict):
        for key, item in value.items():
            yield from _given(item, f"{path}.{key}", is_listed)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _given(item, path, is_listed=True)
    elif isinstance(value, bool) and not is_listed:
        yield f"{path}={value}"
    elif value.numel() if isinstance(value, torch.Tensor) else (value is not None and path.count(".") == 1):
        yield path
