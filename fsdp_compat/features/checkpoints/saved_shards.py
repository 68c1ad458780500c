"""Tells whether the object that a script saves holds this rank's shards of a model."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.features.optimizers.table import live_optimizers
from fsdp_compat.fsdp.tensors import is_dtensor, leaves, local_part
from fsdp_compat.fsdp.weights.local_shards import LocalShard

_SAMPLES = 32


class SavedTensors:
    """A DTensor or ShardedTensor says that it is a part. FSDP1's slices are plain vectors, known by their values."""

    def __init__(self, saved: object) -> None:
        self._all = tensors = _tensors_in(saved)
        self._is_empty = not tensors
        self._dtensors = [t for t in tensors if is_dtensor(t) and local_part(t).shape != t.shape and not t.is_meta]
        self._chunked = [t for t in tensors if hasattr(type(t), "local_shards")]
        self._plain = [t for t in tensors if _is_plain(t)]

    @property
    def is_plain(self) -> bool:
        """Then it has no part of an FSDP2 model."""
        return not (self._is_empty or self._dtensors or self._chunked)

    def has_part_of_peer(self, shards: list[LocalShard]) -> bool:
        """A DTensor that was received or read from a file remembers its place in the mesh."""
        own, saved = _meshes([shard.parameter for shard in shards]), _meshes(self._dtensors)
        return any(a == b and a.get_coordinate() != b.get_coordinate() for a in own for b in saved)

    def is_snapshot_of(self, shards: list[LocalShard]) -> bool:
        """Is it made of copies, which the next step leaves as they are?"""
        parameters = [shard.parameter for shard in shards]
        states = [tensor for optimizer in live_optimizers() for tensor in _state_for(parameters, optimizer)]
        return _addresses(self._all).isdisjoint(_addresses(parameters + states))

    def may_hold(self, shards: list[LocalShard]) -> bool:
        """Could this be the rank's share of a save that every rank makes? When in doubt, it is."""
        sizes = {local_part(shard.parameter).numel() for shard in shards if shard.is_partial}
        has_nothing_to_save = not any(local_part(shard.parameter).numel() for shard in _trained(shards))
        # A script may trim or pad FSDP1's slices, so any vector of floats may be one.
        is_like_a_shard = any(t.numel() in sizes or (t.dim() == 1 and t.is_floating_point()) for t in self._plain)
        return not self.is_plain or is_like_a_shard or has_nothing_to_save

    def holds_most_of(self, shards: list[LocalShard]) -> bool:
        """Does it have a part of most trained weights, or of their optimizer state? Less is a look at a few tensors."""
        trained = _trained(shards)
        partial = [shard.parameter for shard in trained if shard.is_partial]
        if any(is_dtensor(shard.parameter) for shard in shards):
            return _is_most(map(_shapes, self._dtensors), map(_shapes, partial)) and not self._are_gradients(partial)
        whole_shapes = [shape for shard in trained for shape in shard.whole_shapes]
        if _is_most((tuple(tensor.size()) for tensor in self._dtensors + self._chunked), whole_shapes):
            return True
        if sum(shard.parameter.numel() for shard in trained) == sum(map(math.prod, whole_shapes)):
            return False  # all that is trained lies on this rank
        slices = [_state_for(partial, optimizer) for optimizer in live_optimizers()]
        if Counter(map(math.prod, whole_shapes)) <= Counter(tensor.numel() for tensor in self._plain):
            return any(map(self._has_values_of, slices))  # every weight is there whole
        slices.append(partial)
        if _is_most((tuple(tensor.shape) for tensor in self._plain), whole_shapes):
            # The state dict of the model inside the wrapper has every unit whole but the outermost.
            slices.append([shard.parameter for shard in trained if shard.is_partial and shard.is_outermost])
        return any(map(self._has_values_of, slices))

    def _has_values_of(self, slices: list[Tensor]) -> bool:
        vectors = [tensor for tensor in self._plain if tensor.dim() == 1 and tensor.is_floating_point()]
        if not _is_most(map(len, vectors), (tensor.numel() for tensor in slices)):
            return False
        found, dtypes = list(map(_sample, vectors)), {vector.dtype for vector in vectors}
        return any(_is_most(found, (_sample(tensor, dtype) for tensor in slices)) for dtype in dtypes)

    def _are_gradients(self, parameters: list[Tensor]) -> bool:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return len(self._dtensors) <= len(gradients) and _is_most(map(_sample, self._dtensors), map(_sample, gradients))


def _tensors_in(saved: object) -> list[Any]:
    """It runs none of the user's code, and ends on a container that holds itself."""
    # The optimizers' own lists are passed over, since a script saves `param_groups` for their learning rates.
    seen = {id(group["params"]) for each in live_optimizers() for group in getattr(each, "param_groups", ())}
    tensors, waiting = [], [saved]
    while waiting:
        value = waiting.pop()
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, dict | list | tuple) and id(value) not in seen and not _is_from_each_rank(value):
            seen.add(id(value))
            waiting.extend(dict.values(value) if isinstance(value, dict) else value)
    return tensors


def _is_from_each_rank(value: Any) -> bool:
    """Is it what `gather_object` makes of the ranks' state dicts?"""
    if type(value) is not list or len(value) != dist.get_world_size():
        return False
    return all(isinstance(entry, dict) and dict.keys(entry) == dict.keys(value[0]) for entry in value)


def _meshes(tensors: list[Any]) -> list[Any]:
    return list({id(tensor.device_mesh): tensor.device_mesh for tensor in tensors if is_dtensor(tensor)}.values())


def _addresses(tensors: list[Any]) -> set[int]:
    parts = [part for part in map(local_part, tensors) if type(part) in (torch.Tensor, torch.nn.Parameter)]
    return {part.untyped_storage().data_ptr() for part in parts if _is_plain(part) and part.numel()}


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) is not torch.Tensor and (is_dtensor(tensor) or not isinstance(tensor, torch.nn.Parameter)):
        return False
    is_lazy = isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return not is_lazy and tensor.layout == torch.strided and not tensor.is_nested


def _trained(shards: list[LocalShard]) -> list[LocalShard]:
    """A frozen model, such as an average of weights, counts as a whole."""
    return [shard for shard in shards if shard.parameter.requires_grad] or shards


def _state_for(slices: list[Tensor], optimizer: Any) -> list[Tensor]:
    state = getattr(optimizer, "state", {})
    pairs = [(tensor, value) for tensor in slices if tensor in state for value in leaves(state[tensor])]
    return [
        value
        for tensor, value in pairs
        if torch.is_tensor(value) and _is_plain(local_part(value)) and value.shape == tensor.shape
    ]


def _is_most(found: Iterable[Hashable], wanted: Iterable[Hashable]) -> bool:
    counts = Counter(wanted)
    return 2 * (Counter(found) & counts).total() > counts.total()


def _shapes(tensor: Tensor) -> Hashable:
    return tensor.shape, local_part(tensor).shape


def _sample(tensor: Tensor, dtype: Any = None) -> Hashable:
    """Return the size and some evenly spaced values, as text so that NaNs are equal."""
    flat = local_part(tensor).detach().reshape(-1)
    picked = flat[:: len(flat) // _SAMPLES + 1].to(dtype or flat.dtype)
    return len(flat), "" if flat.is_meta else repr(picked.tolist())
