"""Notices a write to a gathered weight, and carries it into this rank's shard. It needs no collective."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.data_writes import DataWrites, is_written, unwatched_data
from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, stage_of
from fsdp_compat.fsdp.tensors import local_part, version_of
from fsdp_compat.fsdp.units import Holder
from fsdp_compat.fsdp.weights import flat_parameters
from fsdp_compat.fsdp.weights.backups import Backups


class OwnPart(NamedTuple):
    """This rank's elements of one weight."""

    holders: list[Holder]
    shape: tuple[int, ...]  # of the whole weight
    shard: Any
    cut: Callable[[Any], Any]  # finds them in the whole weight
    stepped: Any = None  # under FSDP2, the parameter whose version shows that the shard has moved on


def own_parts(state: UnitState, group: ParamGroup) -> Iterator[OwnPart]:
    if fsdp_version(state) == 1:
        if stage_of(group) != "SUMMON_FULL_PARAMS":  # which writes back by itself, or has been told not to
            for slot in flat_parameters.slots(state):
                part = slot.in_own_shard()
                cut = functools.partial(_run_of, part.start, part.local.numel())
                yield OwnPart(slot.holders, slot.shape, part.local, cut)
        return
    for param in group.fsdp_params:
        shard, info = local_part(param.sharded_param), param._module_info
        if type(shard) is torch.Tensor:  # a subclass may gather something other than its own values
            dim = getattr(getattr(param, "fsdp_placement", None), "dim", 0)
            ranks, rank = getattr(param.mesh_info, "shard_mesh_size", 1), getattr(param.mesh_info, "shard_mesh_rank", 0)
            cut = functools.partial(_chunk_of, dim, ranks, rank)
            holders = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
            yield OwnPart(holders, tuple(param._orig_size), shard, cut, param.sharded_param)


def _run_of(start: int, count: int, whole: Tensor) -> Any:
    return whole.as_strided((count,), (1,), whole.storage_offset() + start)


def _chunk_of(dim: int, ranks: int, rank: int, whole: Tensor) -> Any:
    return whole.chunk(ranks, dim)[rank]


class WatchedCopy:
    """A gathered weight, from the moment at which its module got it."""

    def __init__(self, part: OwnPart, tensor: Tensor) -> None:
        self.part, self.tensor = part, tensor
        self.is_flat = part.stepped is None
        self.memory = unwatched_data(local_part(tensor))
        self.writes = DataWrites([tensor])
        self.version = version_of(tensor)
        self.shard_version = self._shard_version()

    def _shard_version(self) -> Any:
        return self.is_flat or (version_of(self.part.stepped), version_of(self.part.shard))

    def was_given_new_data(self) -> bool:
        now, memory = local_part(self.tensor), self.memory
        is_alike = (now.shape, now.dtype, now.device) == (memory.shape, memory.dtype, memory.device)
        return is_alike and bool(now.untyped_storage().nbytes()) and now.data_ptr() != memory.data_ptr()

    def count_writes(self) -> int:
        own = 0 if self.version is None else (version_of(self.tensor) or 0) - self.version
        return self.writes.count() + (min(own, 1) if self.is_flat else own)  # a flat parameter's views count together

    def is_edited(self) -> bool:
        return bool(self.count_writes()) or self.was_given_new_data()

    def _is_current(self) -> bool:
        has_values = bool(self.memory.untyped_storage().nbytes()) or (not self.is_flat and self.was_given_new_data())
        return has_values and self.shard_version == self._shard_version() and not is_written(self.part.stepped)

    def keep_edit(self, backups: Backups) -> bool:
        """Returns whether it has kept a write made since the last call. A settled host waits only for offloading."""
        if not self.is_edited() or not self._is_current():
            return False
        writes, self.version = self.count_writes(), version_of(self.tensor)
        if backups.exist_for(self.part, self.tensor, self.memory):  # the restoring may come after this copy is freed
            return False
        whole = self.memory
        if self.was_given_new_data():
            if self.is_flat:  # that lasts through the backward pass, as a swap for quantized weights needs it to
                return False
            # FSDP2 would go on gathering into the old memory, which nothing reads.
            whole = unwatched_data(local_part(self.tensor))
            if self.memory.untyped_storage().nbytes():
                self.memory.copy_(whole)
            local_part(self.tensor).data = self.memory
        self.writes.restart()
        if writes > 1 and self.memory.dtype != self.part.shard.dtype:  # an edit and its undoing leave rounding errors
            return False
        self._write(whole)
        return True

    def keep_undoing(self) -> bool:
        """Under FSDP1 after the forward pass, when the version counter also counts writes to the shard."""
        if is_undone := self._is_current() and bool(self.writes.count() or self.was_given_new_data()):
            self._write(unwatched_data(self.tensor).contiguous())
        return is_undone

    def _write(self, whole: Tensor) -> None:
        if self.part.shard.numel():
            _take_changes(unwatched_data(self.part.shard), self.part.cut(whole))


def start_watching(parts: list[OwnPart]) -> list[WatchedCopy]:
    """Begin with the weights that the modules hold now."""
    copies = []
    for part in parts:
        module, name = part.holders[0]
        tensor = vars(module).get(name, module._parameters.get(name))
        local = local_part(tensor)
        if type(local) in (torch.Tensor, torch.nn.Parameter) and tuple(local.shape) == part.shape:
            copies.append(WatchedCopy(part, tensor))
    return copies


def _take_changes(shard: Tensor, edited: Tensor) -> None:
    edited = edited.to(shard.device)
    if edited.dtype == shard.dtype or not edited.is_floating_point():
        shard.copy_(edited)
        return
    # The shard has more digits than the copy, and training needs them.
    before, after = shard.to(edited.dtype).to(shard.dtype), edited.to(shard.dtype)
    scaled = shard * (after / before)
    exact = torch.where(scaled.to(edited.dtype) == edited, scaled, after)
    # An edit that is undone again leaves rounding errors, which would add up in the shard.
    is_rounding = (after - before).abs().max() <= torch.finfo(edited.dtype).eps * before.abs().max()
    shard.copy_(torch.where(is_rounding | (after == before), shard, exact))
