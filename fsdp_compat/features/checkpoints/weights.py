"""Saves a model's weights into a checkpoint under accelerate's keys, and loads them from any keys that it has used."""

import copy
import re
from typing import Any

import torch

from fsdp_compat.engine import versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.versions import Range
from fsdp_compat.features.checkpoints.adapters import adapter_keys, is_peft
from fsdp_compat.features.checkpoints.files import OPTIMIZER, Call, Place
from fsdp_compat.features.checkpoints.gather import parts_to_gather
from fsdp_compat.features.checkpoints.reading import (
    Source,
    Stored,
    as_rank_0_sees,
    first_existing,
    is_stored_shard,
    listed,
    open_first,
)
from fsdp_compat.features.weights.editing import write_back
from fsdp_compat.fsdp import dcp, quantized, user_hooks
from fsdp_compat.fsdp.units import bare, plain_name
from fsdp_compat.fsdp.weights.index import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.weights.parts import Part, on_cpu
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import failing_together, on_any_rank

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SCALE = re.compile(r"(.*\.|)(weight\..+|SCB|weight_format)")


class Weights:
    """A model's state dict as one process has it, with a Weight for each tensor. Its methods are collectives."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        unsharded = UnshardedCopy(layout)
        self.is_peft = is_peft(unsharded.model)
        self._adapter = unsharded.model.active_adapters[0] if self.is_peft else None
        state = unsharded.model.state_dict(keep_vars=True)
        self._by_key = {key: weight for key, value in state.items() if (weight := unsharded.weight_of(value))}
        self._others = {key: value for key, value in state.items() if key not in self._by_key}
        self._scales = _scales_among(self._others, self._by_key)
        self.loaded_beyond_adapter = False

    @classmethod
    def find(cls, call: Call, loading: bool = False) -> "Weights | None":
        """Return None to leave the call to accelerate, which runs the user's hooks but loses parts of an adapter."""
        layout, model = call.layout(call.model), call.model
        if layout is None:
            return None
        hooked = user_hooks.takes_part_in_saving(model)
        if loading:
            hooked = hooked or user_hooks.edits_what_is_loaded(model) or any(user_hooks.hooks_after_loading(model))
        if on_any_rank(hooked) and not (call.adapter_only and is_peft(bare(model))):
            if loading:
                layout.prepare_to_load()  # accelerate would take what an evaluation left gathered for the shards
            return None
        weights = cls(layout)
        return weights if weights._is_plain(call.adapter_only) else None

    def _is_plain(self, adapter_only: bool) -> bool:
        """Only a model's own state-dict hooks can save and load the tensors that they rework."""
        seen = set(self._by_key.values())
        all_there = all(weight in seen for weight in self.layout.weights if weight.trainable)
        is_reworked = len(self._others) > sum(map(len, self._scales.values()))
        has_sparse = any(weight.tensor.layout != torch.strided for weight in seen)
        return all_there and (not (is_reworked or has_sparse) or (adapter_only and self.is_peft))

    def save(self, place: Place, adapter_only: bool) -> None:
        is_adapter = adapter_only and self.is_peft
        by_key = self._adapter_entries(place) if is_adapter else self._all_entries()
        scales = {} if is_adapter else {key: Part(value) for key, value in self._others.items()}
        with outside_autograd():
            weights = list(by_key.values())
            held = {weight: weight.part() for weight in weights} if place.sharded else parts_to_gather(weights)
            parts = {weight: _as_stored(weight, part) for weight, part in held.items()}
            # As on stock, each name of a tie has its own tensor, which a script may then edit in place.
            place.write({key: copy.copy(parts[weight]) for key, weight in by_key.items()} | scales)
            self.layout.reshard_fsdp2()

    def load(self, place: Place) -> Any:
        return self.load_from(self._open(place), self._wanted(place))

    def load_from(self, source: Source, wanted: list[Weight]) -> Any:
        """Check everything, and only then change the weights."""
        adapter = adapter_keys(self.layout) if self.is_peft else {}
        known = self._by_key | adapter
        found, unexpected = {}, []
        for key, stored in source.contents.items():
            if weight := known.get(plain_name(key)):
                found[weight] = stored
            elif plain_name(key) not in self._others:
                unexpected.append(key)
        if self.is_peft:  # stock FSDP1 writes a compiled model's frozen root as flat shards; the base model has them
            found = {weight: stored for weight, stored in found.items() if not _is_frozen_shard(weight, stored)}
            self.loaded_beyond_adapter = any(map(_changes_in_training, found.keys() - adapter.values()))
        self._check(source, found, unexpected, wanted)
        with outside_autograd():
            self.layout.prepare_to_load()
            in_order = {weight: found[weight] for weight in self.layout.weights if weight in found}
            if self.is_peft and on_any_rank(user_hooks.edits_what_is_loaded(self.layout.model)):
                self._load_through_hooks(source, in_order)
            else:
                _fill(source, [(stored, weight.part()) for weight, stored in in_order.items()])
            self._load_scales(source, found)
        keys = dcp.IncompatibleKeys([key for key, weight in self._by_key.items() if weight not in found], unexpected)
        for hook, module in user_hooks.hooks_after_loading(self.layout.model):
            hook(module, keys)
        return keys

    def _load_through_hooks(self, source: Source, found: dict[Weight, Any]) -> None:
        """Load an adapter into an unsharded copy first, so that the user's pre-hooks and overrides see it whole."""
        packed = [weight for weight in found if quantized.is_packed(*weight.holders[0])]
        _fill(source, [(found.pop(weight), weight.part()) for weight in packed])
        saved = {weight: Part(torch.empty(weight.shape, dtype=weight.dtype, device="cpu")) for weight in found}
        _fill(source, [(stored, saved[weight]) for weight, stored in found.items()])
        values = {weight: on_cpu(weight.part().gather()) for weight in found}
        model = UnshardedCopy(self.layout, values).model
        for module in model.modules():
            user_hooks.drop_hooks_after_loading(module)  # they run on the model itself
        with failing_together(f"loading {source.path} failed"):
            model.load_state_dict({name: saved[w].local for w in found for name in w.names}, strict=False)
        write_back(values)

    def _load_scales(self, source: Source, found: dict[Weight, Any]) -> None:
        saved = {plain_name(key): stored for key, stored in source.contents.items() if isinstance(stored, Stored)}
        blanks = {
            weight: {name: (saved[key], _blank(saved[key])) for name, key in keys.items() if key in saved}
            for weight, keys in self._scales.items()
            if weight in found
        }
        if requests := [request for entries in blanks.values() for request in entries.values()]:
            source.fill(requests)
        for weight, entries in blanks.items():
            if entries:
                quantized.load_scales(weight.holders[0][0], {name: part.local for name, (_, part) in entries.items()})

    def _all_entries(self) -> dict[str, Weight]:
        if not self.layout.fsdp1_units:
            return self._by_key
        # Under FSDP1 accelerate leaves torch.compile's prefix in, and expects it when it loads.
        paths = {
            plain_name(path): f"{plain_name(path, keep_compiled=True)}."
            for path, _ in self.layout.model.named_modules(remove_duplicate=False)
        }
        entries = {}
        for key, weight in self._by_key.items():
            module, _, attribute = key.rpartition(".")
            entries[f"{paths[module]}{attribute}".lstrip(".") if module in paths else key] = weight
        return entries

    def _adapter_entries(self, place: Place) -> dict[str, Weight]:
        by_name = {weight.name: weight for weight in self.layout.weights}
        # peft may ask the Hub whether to keep the embeddings, and ranks must not get different answers.
        names = as_rank_0_sees(lambda: {k: w.name for k, w in adapter_keys(self.layout, embeddings="auto").items()})
        entries = {key: by_name[name] for key, name in names.items()}
        if not self.layout.fsdp1_units and not place.sharded and versions.matches(accelerate=Range("1.15")):
            entries = {name: weight for weight in entries.values() for name in weight.names}
        # peft leaves out other adapters, layers unfrozen by hand and running statistics. Its loader skips these keys.
        kept = set(entries.values())
        return entries | {w.name: w for w in self.layout.weights if w not in kept and _changes_in_training(w)}

    def _open(self, place: Place) -> Source:
        source, device = place.open(self.layout.device), self.layout.device
        folder = place.folder / self._adapter if self._adapter not in (None, "default") else place.folder
        exported = [folder / name for name in (_ADAPTER_FILES if self.is_peft else MODEL_FILES)]
        if source is None:
            if not place.index and _may_use_export(place):
                source = open_first(exported, device)
            if source is None:
                raise place.missing("weights")
        elif self.is_peft and _is_useless(source) and (adapter := open_first(exported, device)):
            warn_once(f"{source.path} was saved without the whole adapter, so {adapter.path} is loaded in its place")
            return adapter
        return source

    def _wanted(self, place: Place) -> list[Weight]:
        """A resumed run needs all that it trains. An adapter with no optimizer may start a run that trains more."""
        wanted = dict.fromkeys(w for w in self._by_key.values() if w.trainable or not self.is_peft)
        is_adapter_alone = self.is_peft and not _has_optimizer(place)
        return [w for w in adapter_keys(self.layout).values() if w in wanted] if is_adapter_alone else list(wanted)

    def _check(self, source: Source, found: dict[Weight, Any], unexpected: list[str], wanted: list[Weight]) -> None:
        if missing := [weight.name for weight in wanted if weight not in found]:
            extra = f" It has {listed(unexpected, 3)}, which the model lacks." if unexpected else ""
            raise FsdpCompatError(
                f"{source.path} lacks {len(missing)} of the model's tensors: {listed(missing)}.{extra} Nothing was "
                "loaded. Build the model as it was when saved, or resume from an earlier checkpoint."
            )
        source.refuse_shards([weight.name for weight, stored in found.items() if is_stored_shard(stored)])
        shapes = {weight: tuple(getattr(stored, "shape", "?")) for weight, stored in found.items()}
        if misshapen := [f"{w.name} is {shape}, not {w.shape}" for w, shape in shapes.items() if shape != w.shape]:
            raise FsdpCompatError(f"{source.path} does not fit the model, so nothing was loaded: {listed(misshapen)}")
        if unexpected:
            message = f"{source.path} has tensors that the model lacks: {listed(unexpected)}"
            if not self.is_peft and source.path.suffix == ".bin":  # as strict as accelerate is
                raise FsdpCompatError(f"{message}. Nothing was loaded. Build the model as it was when saved.")
            warn_once(message)


def _fill(source: Source, parts: list[tuple[Any, Part]]) -> None:
    source.fill([(stored, part) for stored, part in parts if isinstance(stored, Stored)], checks_first=True)
    for scalar, part in parts:
        if not isinstance(scalar, Stored):
            part.fill(scalar)


def _has_optimizer(place: Place) -> bool:
    return first_existing(Place(place.folder, OPTIMIZER, 0, place.sharded).paths) is not None


def _may_use_export(place: Place) -> bool:
    """Trainer's full checkpoint has the weights twice, and one from save_only_model has only the exported ones."""
    is_trainers = first_existing([place.folder / "trainer_state.json"]) is not None
    return (is_trainers and not place.sharded) or not _has_optimizer(place)


def _scales_among(others: dict[str, Any], by_key: dict[str, Weight]) -> dict[Weight, dict[str, str]]:
    """Find the keys that a quantized layer adds for its weight, by their names in the layer."""
    layers = {key.removesuffix("weight"): w for key, w in by_key.items() if quantized.is_packed(*w.holders[0])}
    scales: dict[Weight, dict[str, str]] = {}
    for key in others:
        if (split := _SCALE.fullmatch(key)) and split[1] in layers:
            scales.setdefault(layers[split[1]], {})[split[2]] = key
    return scales


def _blank(stored: Stored) -> Part:
    return Part(torch.empty(stored.shape, dtype=stored.dtype, device="cpu"))


def _as_stored(weight: Weight, part: Part) -> Part:
    return Part(part.local.to(weight.dtype)) if weight.is_buffer and type(part) is Part else part


def _changes_in_training(weight: Weight) -> bool:
    return weight.trainable or (weight.is_buffer and isinstance(weight.holders[0][0], dcp.RunningNorm))


def _is_frozen_shard(weight: Weight, stored: Any) -> bool:
    is_flat = isinstance(stored, Stored) and len(stored.shape) == 1
    return is_flat and not _changes_in_training(weight) and stored.shape != weight.shape


def _is_useless(source: Source) -> bool:
    return not source.contents or any(map(is_stored_shard, source.contents.values()))
