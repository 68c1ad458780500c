"""Judges from a model's structure and code whether its ranks might run different units."""

import enum
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdp_compat.fsdp.param_groups import own_size
from fsdp_compat.fsdp.units import plain_name

_DEPTH = re.compile(r"layer|block|stage|resnet|attention|^h$|^net$", re.IGNORECASE)
_TRUNK = re.compile(r"emb|norm|^ln|^w[tp]e$|^(lm_)?head$|^out", re.IGNORECASE)
_LIBRARIES = ("torch.", "transformers.", "peft.")


class Risk(enum.IntEnum):
    NONE = 0  # a transformers model that runs one chain of blocks
    UNKNOWN = 1  # it looks like one chain, but its code may skip blocks
    BY_INPUT = 2  # it has towers, which run or not according to the arguments given
    ROUTED = 3  # the data picks among its units


class Layout(NamedTuple):
    risk: Risk
    side: list[bool]  # for each unit: does it lie off the model's longest chain of blocks?
    is_declared: bool  # the user has set `fsdp_skips_units`


def survey(root: Any, units: list[Any]) -> Layout:
    """`units` holds one module for each unit."""
    places = dict(_places(root))
    mine = [places.get(unit, _Place("", (), None)) for unit in units]
    sizes: dict[str, int] = {}
    for unit, place in zip(units, mine, strict=True):
        if place.chain is not None:
            sizes[place.chain] = sizes.get(place.chain, 0) + own_size(unit)
    main = max(sizes, key=sizes.__getitem__, default="")
    side = [place.chain != main and not _holds(place.path, main) for place in mine]
    loose = [place.path for place, off in zip(mine, side, strict=True) if off and place.chain is None]
    if any(map(_says_it_skips, root.modules())):
        return Layout(Risk.ROUTED, side, True)
    return Layout(max(_risk(root, mine, len(sizes), loose), _risk_in_code(places, mine)), side, False)


def fingerprint(args: Any, kwargs: Any) -> int:
    """Stands for which arguments are given and which flags are set, whatever the data."""
    return zlib.crc32(repr(sorted({*_given(dict(enumerate(args)), ""), *_given(kwargs, "")})).encode())


class _Place(NamedTuple):
    path: str
    lists: tuple[str, ...]  # the names of the containers above, whose forward the model's own code replaces
    chain: str | None  # the path of the outermost list above


def _places(root: Any) -> Iterator[tuple[Any, _Place]]:
    from torch import nn

    waiting, seen = [(root, _Place("", (), None))], set()
    while waiting:
        module, place = waiting.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield module, place
        lists, chain, name = place.lists, place.chain, place.path.rpartition(".")[2]
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)) and len(module) > 1:
            lists += (name,)
        is_chain = isinstance(module, (nn.ModuleList, nn.Sequential))
        if chain is None and (is_chain or (isinstance(module, nn.ModuleDict) and _DEPTH.search(name))):
            chain = place.path
        for key, child in module.named_children():
            waiting.append((child, _Place(plain_name(f"{place.path}.{key}").lstrip("."), lists, chain)))


def _risk(root: Any, places: list[_Place], chains: int, loose: list[str]) -> Risk:
    lists = {name for place in places for name in place.lists}
    if any("expert" in name.lower() for name in lists):
        return Risk.ROUTED
    config = getattr(root, "config", None)
    if not (hasattr(root, "base_model_prefix") and type(config).__module__.startswith("transformers.models.")):
        branches = any(not _TRUNK.search(path.rpartition(".")[2]) for path in loose)
        return Risk.BY_INPUT if chains > 1 or branches or not all(map(_DEPTH.search, lists)) else Risk.UNKNOWN
    settings = vars(config)
    towers = [value for value in settings.values() if hasattr(value, "model_type")]
    if len(towers) > 1 or "vision_config" in settings or chains > 1 + bool(settings.get("is_encoder_decoder")):
        return Risk.BY_INPUT
    drops_layers = any("layerdrop" in key and value for key, value in settings.items())
    has_adapters = len(getattr(root, "peft_config", ())) > 1
    return Risk.UNKNOWN if drops_layers or has_adapters else Risk.NONE


def _risk_in_code(places: dict[Any, _Place], units: list[_Place]) -> Risk:
    """What the user's own modules do. transformers' have branches that no job takes, so their structure must tell."""
    from fsdp_compat.features.uneven_ranks.branches import Condition, condition_of_calls

    holders: dict[str, set[str]] = {}  # a module's path -> its children that are or hold units
    for path in (unit.path for unit in units):
        while path:
            path, _, child = path.rpartition(".")
            holders.setdefault(path, set()).add(child)
    callers = {(type(module), frozenset(holders[at.path])) for module, at in places.items() if at.path in holders}
    own = [caller for caller in callers if not getattr(caller[0].forward, "__module__", "").startswith(_LIBRARIES)]
    worst = max((condition_of_calls(*caller) for caller in own), default=Condition.NONE)
    return {Condition.NONE: Risk.NONE, Condition.PRESENCE: Risk.BY_INPUT, Condition.DATA: Risk.ROUTED}[worst]


def _says_it_skips(module: Any) -> bool:
    return bool(vars(module).get("fsdp_skips_units") or getattr(type(module), "fsdp_skips_units", False))


def _holds(path: str, inner: str) -> bool:
    return not path or f"{inner}.".startswith(f"{path}.")


def _given(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _given(item, f"{path}.{key}")
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _given(item, path)
    elif isinstance(value, bool):
        yield f"{path}={value}"
    elif value is not None and 0 not in getattr(value, "shape", ()):
        yield path
