"""A tensor that lies in files, perhaps in pieces, and is read only when it is asked for."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_compat.fsdp.weights.parts import Box, as_bytes
from fsdp_compat.tools.inspection.faults import Fault, Flaw

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredPiece:
    place: tuple[Any, ...]  # for each dimension an offset, or a DTensor's mesh coordinates; replicas have the same
    shape: Shape
    read: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    shape: Shape
    dtype: Any
    pieces: Sequence[StoredPiece]
    is_declared: bool = False  # the file tells the whole shape apart from that of a piece
    by_rank: Sequence["StoredTensor"] = ()  # from each rank, a slice or a copy: no file says which

    @classmethod
    def plain(cls, shape: Shape, dtype: Any, read: Callable[[], Any]) -> "StoredTensor":
        return cls(shape, dtype, [StoredPiece((0,) * len(shape), shape, read)])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @functools.cached_property
    def boxes(self) -> dict[tuple[Any, ...], Box] | None:
        """Where the piece of each place lies, or None unless they fill the tensor exactly."""
        shapes = {piece.place: piece.shape for piece in self.pieces if all(piece.shape)}
        starts = [_starts({(at[axis], shape[axis]) for at, shape in shapes.items()}) for axis in range(len(self.shape))]
        boxes = {at: Box(tuple(map(dict.__getitem__, starts, at)), shape) for at, shape in shapes.items()}
        return boxes if _fill(list(boxes.values()), self.shape) else None

    def read(self) -> Any:
        """The whole tensor. Raises a Fault if a piece is lacking or damaged."""
        if (boxes := self.boxes) is None:
            raise Fault(Flaw.ONE_RANK, "the pieces do not make up the whole")
        if len(self.pieces) == 1 and boxes:
            return self.pieces[0].read().contiguous()
        whole, filled = torch.empty(self.shape, dtype=self.dtype), set()
        for piece in filter(lambda piece: math.prod(piece.shape), self.pieces):
            if piece.place not in filled:
                boxes[piece.place].cut(whole).copy_(piece.read())
            elif not have_same_bits(boxes[piece.place].cut(whole), piece.read()):
                raise Fault(Flaw.RANKS_DIFFER, "two files hold the same part with different values")
            filled.add(piece.place)
        return whole

    def reshaped(self, shape: Shape) -> "StoredTensor":
        return StoredTensor.plain(shape, self.dtype, lambda: self.read().view(shape))

    def joined(self, shape: Shape) -> "StoredTensor":
        """The ranks' flat slices or rows as one tensor of this shape. It stays as it is if they do not add up."""
        slices, numel = self.by_rank, math.prod(shape)
        copies, rest = divmod(sum(part.numel for part in slices), numel or 1)
        is_cut_by_rows = all(len(part.shape) == 1 or part.shape[1:] == shape[1:] for part in slices)
        if rest or not copies or len(slices) % copies or not is_cut_by_rows:
            return self
        shards = len(slices) // copies  # under hybrid sharding, the ranks of one replica come first
        if any(part.numel != slices[rank % shards].numel for rank, part in enumerate(slices)):
            return self
        flat = [part.reshaped((part.numel,)) for part in slices]
        starts = list(itertools.accumulate((part.numel for part in slices), initial=0))
        pieces = [StoredPiece((starts[rank % shards],), part.shape, part.read) for rank, part in enumerate(flat)]
        return StoredTensor((numel,), self.dtype, pieces).reshaped(shape)


def _starts(cuts: set[tuple[Any, int]]) -> dict[Any, int]:
    """The offset of each place along a dimension. A DTensor's follows from the sizes of the pieces before it."""
    starts, end = {}, 0
    for place, size in sorted(cuts):
        starts[place] = place if isinstance(place, int) else end
        end += size
    return starts


def _fill(boxes: list[Box], shape: Shape) -> bool:
    """With no gap and no overlap, the corners of the boxes, counted with signs, cancel but for those of the whole."""
    cut = [axis for axis, size in enumerate(shape) if any((b.offsets[axis], b.sizes[axis]) != (0, size) for b in boxes)]
    if not boxes or len(cut) > 8:  # no library cuts so many dimensions, and each one doubles the corners
        return not boxes and not all(shape)
    corners = collections.Counter[tuple[int, ...]]()
    for sign, (offsets, sizes) in [(-1, Box((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(offsets[axis] + end * sizes[axis] for axis, end in zip(cut, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


def of_all_ranks(parts: list[StoredTensor]) -> StoredTensor:
    """One tensor from what the ranks' files hold under one name."""
    first = parts[0]
    if not first.is_declared:
        return dataclasses.replace(first, by_rank=parts)
    if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
        raise Fault(Flaw.RANKS_DIFFER, "the files give one tensor different shapes or dtypes")
    return dataclasses.replace(first, pieces=[piece for part in parts for piece in part.pieces])


def have_same_bits(one: Any, other: Any) -> bool:
    """Unlike `torch.equal`, this takes NaN for equal to itself."""
    return torch.equal(as_bytes(one.contiguous()), as_bytes(other.contiguous()))
