"""The part of a tensor that this rank holds: how to gather the whole from it, and how to fill it from the whole."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import is_dtensor


class Box(NamedTuple):
    """A block of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def rows(cls, shape: tuple[int, ...], first: int, count: int) -> "Box":
        return cls((first,) + (0,) * (len(shape) - 1), (count, *shape[1:]))

    def cut(self, whole: Any) -> Any:
        return whole[tuple(slice(start, start + size) for start, size in zip(*self, strict=True))]


class Chunks(NamedTuple):
    """What one rank writes of a tensor in a sharded checkpoint."""

    blocks: dict[Box, Any]
    dtype: Any
    shape: tuple[int, ...]


def as_bytes(tensor: Tensor) -> Any:
    """A view of a contiguous tensor that every backend can send, whatever its dtype."""
    return tensor.view(-1).view(torch.uint8)


@dataclass
class Part:
    """A tensor that every rank holds whole, and the base of the other kinds."""

    local: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.local.shape)

    @property
    def box(self) -> Box:
        """The block that `fill` needs."""
        return Box((0,) * len(self.shape), self.shape)

    def fill(self, block: Any) -> None:
        self.local.copy_(block)

    def gather(self) -> Any:
        """The whole tensor. A collective for the other kinds."""
        return self.local

    @property
    def gathers_anew(self) -> bool:
        """Is what `gather` returns sure to share no memory with the model?"""
        return False

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal on the ranks that hold the same elements."""
        return self.box

    def padded(self) -> Any:
        """This rank's elements where they lie in the whole, and zeros elsewhere."""
        return self.local

    def to_write(self) -> Any:
        """This rank's share of a sharded checkpoint."""
        return self.local


class MeshPart(Part):
    """A DTensor, as FSDP2 holds them."""

    @functools.cached_property
    def box(self) -> Box:
        from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor

        chunk = _create_chunk_from_dtensor(self.local)
        return Box(tuple(chunk.offsets), tuple(chunk.sizes))

    def fill(self, block: Any) -> None:
        if block.numel():
            self.local.to_local().copy_(block)

    def padded(self) -> Any:
        local = self.local.to_local()
        whole = local.new_zeros(self.shape)
        if local.numel():
            self.box.cut(whole).copy_(local)
        return whole

    @property
    def gathers_anew(self) -> bool:
        places = enumerate(self.local.placements)
        return any(place.is_shard() and self.local.device_mesh.size(at) > 1 for at, place in places)

    def gather(self) -> Any:
        # With CPU offload the shard is not where the mesh communicates.
        return self.local.to(self.local.device_mesh.device_type).full_tensor()


class StripedPart(MeshPart):
    """A DTensor of which a rank holds several blocks, as tensor parallelism cuts a fused gate and up projection."""

    @functools.cached_property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    @property
    def place(self) -> tuple[Any, ...]:
        where = zip(self.local.device_mesh.get_coordinate(), self.local.placements, strict=True)
        return tuple(at for at, placement in where if not placement.is_replicate())

    def fill(self, block: Any) -> None:
        self.local.to_local().copy_(self._own_elements(block))

    def padded(self) -> Any:
        local = self.local.to_local()
        positions = self._own_elements(torch.arange(math.prod(self.shape)).view(self.shape))
        return local.new_zeros(self.shape).put_(positions.to(local.device), local)

    def to_write(self) -> Any:
        return on_cpu(self.gather())  # torch would record the blocks as one

    def _own_elements(self, whole: Any) -> Any:
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = self.local.device_mesh, self.local.placements
        return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()


def _is_striped(tensor: Tensor) -> bool:
    """FSDP2 also marks its shard as strided if a later dimension of the mesh cuts the same axis. That is one block."""
    placements, mesh = tensor.placements, tensor.device_mesh
    for at, placement in enumerate(placements):
        if hasattr(placement, "split_factor"):
            later = [i for i in range(at + 1, mesh.ndim) if getattr(placements[i], "dim", None) == placement.dim]
            if placement.split_factor != math.prod(map(mesh.size, later)):
                return True
    return False


@dataclass
class FlatPart(Part):
    """A run of elements in the flattened tensor, as FSDP1 holds them. It may be empty."""

    whole_shape: tuple[int, ...]
    start: int
    strides: tuple[int, ...] | None  # of a tensor that is not flattened row by row, such as a channels_last one
    group: Any  # None if this rank holds every element
    device: Any
    owner: int | None = None  # the rank of the group that holds every element, if one does

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape

    @property
    def box(self) -> Box:
        if not self.shape or self.strides or not math.prod(self.shape):
            return super().box
        row = math.prod(self.shape[1:])
        first, end = self.start // row, -(-(self.start + self.local.numel()) // row)
        return Box.rows(self.shape, first, end - first if self.local.numel() else 0)

    def fill(self, block: Any) -> None:
        if not self.local.numel():
            return
        if self.strides:
            laid_out = block.new_empty_strided(self.shape, self.strides).copy_(block)
            block = laid_out.as_strided((block.numel(),), (1,))
        skipped = self.box.offsets[0] * math.prod(self.shape[1:]) if self.shape else 0
        self.local.copy_(block.reshape(-1)[self.start - skipped :][: self.local.numel()])

    @property
    def place(self) -> tuple[Any, ...]:
        return self.start, self.local.numel()

    def padded(self) -> Any:
        return self._shaped(self._among_zeros())

    @property
    def gathers_anew(self) -> bool:
        return self.group is not None

    def gather(self) -> Any:
        if self.group is not None and self.owner is not None:
            flat = torch.empty(math.prod(self.shape), dtype=self.local.dtype, device=self.device)
            flat[: self.local.numel()].copy_(self.local)
            dist.broadcast(as_bytes(flat), dist.get_global_rank(self.group, self.owner), self.group)
            return self._shaped(flat)
        flat = self._among_zeros()
        if self.group is not None:
            dist.all_reduce(as_bytes(flat), group=self.group)  # exact: one rank has each byte and the rest add zero
        return self._shaped(flat)

    def _among_zeros(self) -> Any:
        if self.group is None:
            return self.local
        flat = torch.zeros(math.prod(self.shape), dtype=self.local.dtype, device=self.device)
        flat[self.start :][: self.local.numel()].copy_(self.local)
        return flat

    def _shaped(self, flat: Any) -> Any:
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def to_write(self) -> Any:
        if self.group is None or not self.shape or self.strides or not math.prod(self.shape):
            return on_cpu(self.gather())
        boxes = list(_boxes_of_run(self.shape, self.start, self.start + self.local.numel()))
        pieces = self.local.split([math.prod(box.sizes) for box in boxes]) if boxes else ()
        blocks = {box: piece.view(box.sizes) for box, piece in zip(boxes, pieces, strict=True)}
        return Chunks(blocks, self.local.dtype, self.shape)


def _boxes_of_run(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """In order: the end of one row, whole rows, and the start of another."""
    row = math.prod(shape[1:])
    while start < stop:
        first, skipped = divmod(start, row)
        if not skipped and (count := (stop - start) // row):
            yield Box.rows(shape, first, count)
            start += count * row
        else:
            end = min(stop, (first + 1) * row)
            for inner in _boxes_of_run(shape[1:], skipped, end - first * row):
                yield Box((first, *inner.offsets), (1, *inner.sizes))
            start = end


@dataclass
class LazyPart(Part):
    """`local` is a function that makes the part, so that only one at a time takes the device's memory."""

    def gather(self) -> Any:
        return self.local().gather()

    def to_write(self) -> Any:
        share = self.local().to_write()
        if isinstance(share, Chunks):
            return share._replace(blocks={box: on_cpu(block) for box, block in share.blocks.items()})
        return share.to("cpu")


def part_of(tensor: Tensor) -> Part:
    """The part for a DTensor or an ordinary tensor."""
    if not is_dtensor(tensor):
        return Part(tensor.detach())
    return (StripedPart if _is_striped(tensor) else MeshPart)(tensor.detach())


def on_cpu(tensor: Tensor) -> Any:
    """A contiguous copy that shares nothing with the model."""
    order = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
    return tensor if tensor.is_meta else tensor.to("cpu", copy=True, memory_format=order)
