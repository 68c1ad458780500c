"""Reads FSDP1's flat parameters in place, without its state-dict hooks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.units import Holder, is_fsdp1, is_fsdp2, uncompiled, units
from fsdp_compat.fsdp.weights.parts import FlatPart


def fsdp1_units(model: Module) -> list[Any]:
    """List the FSDP1 units in this model, and those around it if it was unwrapped."""
    found = units(model)
    inside = list(filter(is_fsdp1, found))
    if any(map(is_fsdp2, found)) or is_fsdp1(uncompiled(model)):
        return inside
    return [*filter(is_fsdp1, units_around(uncompiled(model))), *inside]


def is_summoned(unit: Any) -> bool:
    """Is the caller inside `summon_full_params` for this unit?"""
    return unit._handle._training_state.name == "SUMMON_FULL_PARAMS"


@dataclass
class FlatSlot:
    """Tells where one original parameter lies in a unit's flat parameter."""

    unit: Any
    index: int
    offset: int
    holders: list[Holder]

    @property
    def flat(self) -> Any:
        return self.unit._handle.flat_param

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.flat._shapes[self.index])

    @property
    def parameter(self) -> Any:
        """This is what an optimizer holds for it."""
        return self.flat._params[self.index] if self.unit._use_orig_params else self.flat

    @property
    def is_flattened(self) -> bool:
        """It is false only for an original parameter under NO_SHARD, which keeps its shape."""
        return self.unit._handle.uses_sharded_strategy or not self.unit._use_orig_params

    @property
    def ranks(self) -> range:
        """These hold a part of it, by their place in the unit's group."""
        size = self.flat._sharded_size.numel()
        return range(self.offset // size, (self.offset + math.prod(self.shape) - 1) // size + 1)

    def weight(self) -> FlatPart:
        shard, flat = _shard(self.flat), self.flat.data
        if is_summoned(self.unit):
            # With rank0_only the other ranks hold no whole copy, and cannot get one.
            whole = flat.numel() >= self.flat._unpadded_unsharded_size.numel()
            source = flat if whole else flat.new_empty(self.flat._unpadded_unsharded_size, device="meta")
            return self._part(source[self.offset :][: math.prod(self.shape)], 0, self._strides(), gathers=False)
        part = self._in_shard(shard)
        if self._was_replaced(shard) and self.parameter.numel() == part.local.numel():
            part.local = self.parameter.detach().reshape(-1).to(shard.dtype)
        return part

    def in_own_shard(self) -> FlatPart:
        """Unlike `weight`, it looks past what the caller has summoned or replaced."""
        return self._in_shard(_shard(self.flat))

    def in_copy(self) -> FlatPart:
        """Read it from what a pass has left gathered."""
        whole = self.flat._full_param_padded[self.offset :][: math.prod(self.shape)]
        return self._part(whole, 0, self._strides(), gathers=False)

    def matches_copy(self) -> bool:
        """Is there such a copy, with this rank's elements exactly as they are now?"""
        if not hasattr(self.flat, "_full_param_padded") or not self.flat._full_param_padded.untyped_storage().nbytes():
            return False
        own = self.weight()
        copied = self.in_copy().local[own.start :][: own.local.numel()]
        return copied.dtype == own.local.dtype and copied.to(own.local.device).equal(own.local)

    def _was_replaced(self, shard: Any) -> bool:
        """After `parameter.data = ...`, the flat parameter is stale until the next forward."""
        if not self.unit._use_orig_params or self.unit._handle._training_state.name != "IDLE":
            return False
        storage = self.parameter.untyped_storage()
        return bool(storage.nbytes()) and storage.data_ptr() != shard.untyped_storage().data_ptr()

    def state(self, tensor: Tensor) -> FlatPart:
        """Find this parameter's elements in an optimizer state that is shaped like `parameter`."""
        if self.unit._use_orig_params:
            return self._part(tensor.reshape(-1), self._span()[0], None)
        return self._in_shard(tensor)

    def is_here(self) -> bool:
        """Does this rank hold any of its elements?"""
        start, stop = self._span()
        return stop > start

    def _in_shard(self, shard: Any) -> FlatPart:
        start, stop = self._span()
        first = max(self.offset + start - self._shard_start(), 0)
        return self._part(shard[first:][: stop - start], start, self._strides())

    def _shard_start(self) -> int:
        handle = self.unit._handle
        return handle.rank * self.flat._sharded_size.numel() if handle.uses_sharded_strategy else 0

    def _span(self) -> tuple[int, int]:
        start, count = self._shard_start() - self.offset, math.prod(self.shape)
        return min(max(start, 0), count), min(max(start + self.flat._sharded_size.numel(), 0), count)

    def _strides(self) -> tuple[int, ...] | None:
        contiguous = getattr(self.flat, "_contiguities", None)
        return None if contiguous is None or contiguous[self.index] else tuple(self.flat._strides[self.index])

    def _part(self, local: Any, start: int, strides: tuple[int, ...] | None, gathers: bool = True) -> FlatPart:
        handle = self.unit._handle
        group = handle.process_group if gathers and handle.uses_sharded_strategy else None
        has_owner = math.prod(self.shape) and len(self.ranks) == 1
        owner = self.offset // self.flat._sharded_size.numel() if has_owner else None
        return FlatPart(local, self.shape, start, strides, group, handle.device, owner)


def slots(unit: Any) -> Iterator[FlatSlot]:
    if unit._handle is None:
        return
    flat = unit._handle.flat_param
    aliases: dict[tuple[int, str], list[Holder]] = {}
    for info in flat._shared_param_infos:
        aliases.setdefault((id(info.prim_module), info.prim_param_name), []).append((info.module, info.param_name))
    index = offset = 0
    for count, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            name, module, _ = flat._param_infos[index]
            yield FlatSlot(unit, index, offset, [(module, name), *aliases.get((id(module), name), [])])
            index += 1
        offset += count


@torch.no_grad()
def keep_only_shard(unit: Any) -> None:
    """Make the shard the one copy of the unit's weights, so that the next forward sees what is written to it."""
    handle = unit._handle
    if handle is None:
        return
    if hasattr(handle.flat_param, "_local_shard"):  # absent until the first forward
        handle.reshard(False)
        handle._prefetched = False
    if unit._use_orig_params:
        if handle._offload_params:
            vars(handle.flat_param).setdefault("_cpu_grad", None)  # NO_SHARD reads it, and only a forward sets it
        handle._writeback_orig_params()
        handle._use_sharded_views()
    gathered = getattr(handle.flat_param, "_full_param_padded", None)
    if gathered is not None and handle.uses_sharded_strategy:
        gathered.untyped_storage().resize_(0)  # a forward without a backward leaves it filled


def _shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat.data)
