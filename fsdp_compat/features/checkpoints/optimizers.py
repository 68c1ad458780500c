"""Saves and loads an optimizer's state by parameter name and whole shape, as accelerate stores it."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fsdp_compat.engine import this_process, versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.versions import Range
from fsdp_compat.features.checkpoints.files import OPTIMIZER, Call, Place
from fsdp_compat.features.checkpoints.reading import (
    WAY_OUT,
    Request,
    ShardedSource,
    Source,
    Stored,
    is_stored_shard,
    listed,
)
from fsdp_compat.features.optimizers import extra_parameters, kinds, quantized, whole_step
from fsdp_compat.features.optimizers.first_state import state_before_first_step
from fsdp_compat.features.optimizers.pairing import Weights, unwrapped, weights_of
from fsdp_compat.fsdp import dcp
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.tensors import is_dtensor, local_part
from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.fsdp.user_hooks import saves_its_own_way
from fsdp_compat.fsdp.weights.index import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.weights.parts import LazyPart, Part
from fsdp_compat.ranks.agreement import merged, on_any_rank

_QUANTIZING_LIBRARIES = ("bitsandbytes", "torchao")
_ADAM = (torch.optim.Adam, torch.optim.AdamW)
_COUNTERS = ("step", "mu_product", "eta", "mu")
_TORCHS_OWN = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}  # Adam's and SGD's state
_MOMENTS = {"state1", "state1_0", "exp_avg"}


class _Scalar(NamedTuple):
    """A tensor without dimensions. The ranks report these to one another, and real tensors are slow to unpickle."""

    value: float
    dtype: Any


class _Spread(NamedTuple):
    """Stands for a state tensor that has to be gathered."""

    dtype: Any
    fits: bool  # False if FSDP1's slices cannot be told in it


class OptimizerState:
    """`save` and `load` are collectives. They return False, on every rank, for state that they cannot shard."""

    def __init__(self, layout: Layout, optimizer: Optimizer, weights: Weights) -> None:
        self.layout, self.optimizer = layout, optimizer
        self._examples: dict[tuple[Weight, str], Any] = {}  # state that is not shaped like its parameter
        # One flat parameter stands for many weights.
        self._groups = [[(p, weights[p]) for p in group["params"]] for group in optimizer.param_groups]
        self._whole = whole_step.stepped_whole(optimizer, layout)
        self._is_encoded = _is_quantized(optimizer) and not self._whole
        self.loaded_groups: list[int | None] = []  # for each group, the saved one whose settings it has taken

    @classmethod
    def find(cls, call: Call) -> "OptimizerState | None":
        """Pairs the optimizer with the first model that has all its parameters, or leaves it to accelerate."""
        layouts = map(call.layout, (call.model, *call.accelerator._models))
        return cls.among(filter(None, layouts), call.optimizer, call.place(OPTIMIZER))

    @classmethod
    def among(cls, layouts: Iterable[Layout], optimizer: Optimizer, place: Place) -> "OptimizerState | None":
        """Pairs the optimizer with the first of these models that has all its parameters."""
        optimizer = unwrapped(optimizer)
        is_quantizing = type(optimizer).__module__.startswith(_QUANTIZING_LIBRARIES)
        if is_quantizing and not (_is_quantized(optimizer) and this_process.registry.is_on("quantized-optimizers")):
            return None
        for layout in layouts:
            if not layout.fsdp1_units and not versions.matches(accelerate=Range("1.7")):
                return None  # FSDP2's first release stores state by position
            if not layout.fsdp1_units and kinds.is_torchao(optimizer) and place.sharded:
                return None  # torch stores these shards as they are
            weights = weights_of(optimizer, layout)
            for number, parameter in enumerate(filter(extra_parameters.is_shared, held_by(optimizer))):
                name = f"outside_the_model.{number}"
                weights[parameter] = [Weight(parameter, parameter.dtype, names=[name], compiled_name=name)]
            if all(parameter in weights for parameter in held_by(optimizer)):
                return None if on_any_rank(saves_its_own_way(optimizer)) else cls(layout, optimizer, weights)
        return None

    def save(self, place: Place) -> bool:
        held = {w: self._state_of(w) for group in self._groups for _, ws in group for w in ws}
        with outside_autograd():
            if not self.layout.fsdp1_units and not any(held.values()):
                held = {weight: self._unused_state(weight) for weight in held}
            mine = {
                w.name: _describe(w, state) for w, state in held.items() if state and (not w.slot or w.slot.is_here())
            }
            fits = all(getattr(value, "fits", True) for state in mine.values() for value in state.values())
            fits = fits and not any(map(_is_nested, held.values()))
            if on_any_rank(not fits or not all(map(torch.is_tensor, self.optimizer.state))):  # or of no parameter
                return False
            described = merged(mine)
            states = {
                self._key(weight): {key: _to_save(weight, own.get(key), v) for key, v in described[weight.name].items()}
                for weight, own in held.items()
                if weight.name in described
            }
            groups = [
                {**settings, "params": [self._key(weight) for _, weights in group for weight in weights]}
                for settings, group in zip(self.optimizer.param_groups, self._groups, strict=True)
            ]
            place.write({"state": states, "param_groups": groups})
        return True

    def load(self, place: Place) -> bool:
        source = place.open(self.layout.device)
        if source is None:
            raise place.missing("optimizer")
        if any(not isinstance(state, dict) or _is_nested(state) for state in source.contents.get("state", {}).values()):
            return False
        by_name = {plain_name(str(name)): state for name, state in source.contents.get("state", {}).items() if state}
        settings = self._saved_settings(source)
        weights = [weight for group in self._groups for _, held in group for weight in held]
        saved = {weight: by_name[name] for weight in weights for name in weight.names if name in by_name}
        odd = [(w, key) for w, state in saved.items() for key, v in state.items() if _is_odd(w, v)]
        self._check(source, saved, odd)
        odd = [(weight, key) for weight, key in odd if weight.tensor not in self._whole]
        if any(weight.slot for weight, _ in odd):
            return False
        if saved and (fresh := [weight.name for weight in weights if weight.trainable and weight not in saved]):
            warn_once(f"{source.path} has no state for {listed(fresh)}, so theirs begins with their next gradient")
        with outside_autograd():
            self.layout.prepare_to_load()
            if any(is_dtensor(weight.tensor) for weight, _ in odd):
                dcp.init_optimizer_state(self.optimizer)  # only the optimizer knows how it shards such state
            self._examples = {(w, key): self.optimizer.state.get(w.tensor, {}).get(key) for w, key in odd}
            self.optimizer.state.clear()  # or the device would hold the old state and the new at once
            requests: list[Request] = []
            states, groups, position = {}, [], 0
            for group, setting, own in zip(self._groups, settings, self.optimizer.param_groups, strict=True):
                setting = _as_held(setting, own, requests) if isinstance(source, ShardedSource) else setting
                groups.append({**setting, "params": list(range(position, position + len(group)))})
                for parameter, held in group:
                    state = self._state_to_fill(parameter, {w: saved[w] for w in held if w in saved}, requests)
                    # FSDP1 gives no gradient, and so no state, to a parameter that lies on other ranks.
                    if self._is_encoded:  # one at a time, since plain moments take four times the memory
                        source.fill(requests)
                        requests.clear()
                        if state and local_part(parameter).numel():
                            quantized.encode(self.optimizer, parameter, state)
                    elif state and (parameter.numel() or not held[0].slot or parameter in self._whole):
                        states[position] = state
                    position += 1
            source.fill(requests)
            encoded = dict(self.optimizer.state)
            self.optimizer.load_state_dict({"state": states, "param_groups": groups})
            self.optimizer.state.update(encoded)
        return True

    def _state_of(self, weight: Weight) -> dict[str, Any]:
        if self._is_encoded:
            return quantized.decoded(self.optimizer, weight.tensor)
        state = self.optimizer.state.get(weight.tensor, {})
        if weight.tensor not in self._whole:
            return state
        whole = [key for key, v in state.items() if torch.is_tensor(v) and v.dim() and whole_step.is_whole(weight, v)]
        return state | {key: Part(whole_step.as_whole(weight, state[key])) for key in whole}

    def _key(self, weight: Weight) -> str:
        return weight.compiled_name if self.layout.fsdp1_units else weight.name

    def _unused_state(self, weight: Weight) -> dict[str, Any]:
        """Stock FSDP2 loading wants state for every parameter. Adam's is zero before its first step."""
        if type(self.optimizer) not in _ADAM or not weight.trainable:
            return {}
        return state_before_first_step(self.optimizer, self.optimizer.defaults, weight.tensor)

    def _saved_settings(self, source: Source) -> list[dict[str, Any]]:
        """Return the saved learning rate and so on for each of the optimizer's groups, matched by parameters."""
        saved = source.contents.get("param_groups") or []
        group_of = {plain_name(str(name)): at for at, group in enumerate(saved) for name in group.get("params", ())}
        self.loaded_groups, settings = [], []
        for at, (group, own) in enumerate(zip(self._groups, self.optimizer.param_groups, strict=True)):
            places = {w: {group_of[n] for n in w.names if n in group_of} for _, held in group for w in held}
            if missing := [weight.name for weight, found in places.items() if weight.trainable and not found]:
                raise FsdpCompatError(
                    f"{source.path} lacks {len(missing)} of the optimizer's parameters: {listed(missing)}. Train the "
                    "same parameters as when it was saved, or resume from an earlier checkpoint."
                )
            found = set().union(*places.values()) or ({at} if at < len(saved) else set())
            # Trainer makes a group for each mesh, so another layout may join groups that are alike.
            if len({repr({**saved[one], "params": None}) for one in found}) > 1:
                raise FsdpCompatError(
                    f"{source.path} splits parameter group {at} over {len(found)} groups. Build the optimizer, and set "
                    "use_orig_params, as when it was saved."
                )
            self.loaded_groups.append(min(found, default=None))
            settings.append(dict(saved[min(found)] if found else own))
        return settings

    def _check(self, source: Source, saved: dict[Weight, Any], odd: list[tuple[Weight, str]]) -> None:
        source.refuse_shards([w.name for w, state in saved.items() if any(map(is_stored_shard, state.values()))])
        if self._is_encoded and (bare := [w.name for w, state in saved.items() if not _MOMENTS & state.keys()]):
            raise FsdpCompatError(
                f"{source.path} has no moments that this optimizer can use for {listed(bare)}. {WAY_OUT}"
            )
        if type(self.optimizer) not in (*_ADAM, torch.optim.SGD):
            return
        needed = ("step", "exp_avg", "exp_avg_sq") if isinstance(self.optimizer, _ADAM) else ()
        if missing := [f"{key} of {w.name}" for w, state in saved.items() for key in needed if key not in state]:
            raise FsdpCompatError(f"{source.path} lacks {listed(missing)}. {WAY_OUT}")
        if misshapen := [f"{key} of {w.name}" for w, key in odd if key in _TORCHS_OWN]:  # a script may add state
            raise FsdpCompatError(f"{source.path} has the wrong shape for {listed(misshapen)}")

    def _state_to_fill(self, parameter: Tensor, saved: dict[Weight, Any], requests: list[Request]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for weight, entries in saved.items():
            for key, value in entries.items():
                if parameter in self._whole and _is_odd(weight, value):
                    whole = torch.zeros(value.shape, dtype=value.dtype, device=self.layout.device)
                    state[key] = whole_step.as_held(weight, whole)
                    requests.append((value, Part(whole)))
                    continue
                # In a checkpoint, a scalar parameter's moments look like its step count.
                is_moment = weight.slot and not weight.shape and torch.is_tensor(value) and key not in _COUNTERS
                is_moment = is_moment and parameter not in self._whole
                if not isinstance(value, Stored) and not is_moment:
                    state.setdefault(key, value.clone() if torch.is_tensor(value) else value)
                    continue
                if key not in state:
                    state[key] = self._blank(parameter, weight, key, value)
                part = weight.state(state[key])
                if is_moment:
                    part.fill(value)
                else:
                    requests.append((value, part))
        return state

    def _blank(self, parameter: Tensor, weight: Weight, key: str, stored: Any) -> Any:
        if not _is_odd(weight, stored):
            layout = {"memory_format": torch.contiguous_format} if weight.slot else {}
            return torch.zeros_like(parameter, dtype=stored.dtype, **layout)
        like = self._examples[weight, key]
        if is_dtensor(like) and tuple(like.shape) == stored.shape:
            return torch.zeros_like(like)
        return torch.zeros(stored.shape, dtype=stored.dtype, device=parameter.device)


def _as_held(saved: Any, own: Any, requests: list[Request]) -> Any:
    """A sharded checkpoint has a group's dicts with strings as keys, lacks its empty ones, and keeps tensors apart."""
    if isinstance(saved, Stored):
        tensor = torch.empty(saved.shape, dtype=saved.dtype, device=getattr(own, "device", "cpu"))
        requests.append((saved, Part(tensor)))
        return tensor
    if not isinstance(saved, dict) or not isinstance(own, dict):
        return saved
    keys = {str(key): key for key in own}
    named = {keys.get(key, key): value for key, value in saved.items()}
    empty = {key: value for key, value in own.items() if isinstance(value, dict) and not value}
    return empty | {key: _as_held(value, own.get(key), requests) for key, value in named.items()}


def _is_quantized(optimizer: Optimizer) -> bool:
    return kinds.is_bitsandbytes(optimizer) or kinds.is_torchao(optimizer)


def _is_nested(state: dict[str, Any]) -> bool:
    """Such containers may hold shards."""
    return any(type(value) in (list, tuple, dict) for value in state.values())


def _is_odd(weight: Weight, saved: Any) -> bool:
    return isinstance(saved, Stored) and saved.shape != weight.shape


def _describe(weight: Weight, state: dict[str, Any]) -> dict[str, Any]:
    def describe(value: Any) -> Any:
        if isinstance(value, functools.partial | Part):
            return _Spread(torch.float32, True)
        if not torch.is_tensor(value):
            return value
        if not value.dim() and not is_dtensor(value):
            return _Scalar(value.item(), value.dtype)
        return _Spread(value.dtype, not weight.slot or value.shape == weight.tensor.shape)

    return {key: describe(value) for key, value in state.items()}


def _to_save(weight: Weight, own: Any, described: Any) -> Any:
    if isinstance(described, _Scalar):
        return torch.tensor(described.value, dtype=described.dtype, device="cpu")
    if not isinstance(described, _Spread):
        return described
    if own is None:
        own = torch.zeros_like(weight.tensor, dtype=described.dtype)
    if isinstance(own, functools.partial):
        return LazyPart(lambda: weight.state(own()))
    return own if isinstance(own, Part) else weight.state(own)
