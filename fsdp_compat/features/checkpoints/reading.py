"""Opens a checkpoint on every rank and reads each rank's parts. Damage raises the same error on all of them."""

import contextlib
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader, LoadPlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata

from fsdp_compat.engine import versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Device, Tensor
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp import dcp
from fsdp_compat.fsdp.tensors import is_dtensor, local_part
from fsdp_compat.fsdp.weights.parts import Box, FlatPart, Part, as_bytes
from fsdp_compat.ranks.agreement import failing_together, from_first_rank, raise_together

WAY_OUT = "Resume from an earlier checkpoint."
_BATCH_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Stored:
    """Stands for a tensor in a checkpoint's contents. Tensors without dimensions are there as themselves."""

    key: Any
    shape: tuple[int, ...]
    dtype: Any
    is_shard: bool = False  # one rank's part, written as if it were the whole


def is_stored_shard(value: Any) -> bool:
    return isinstance(value, Stored) and value.is_shard


Request = tuple[Stored, Part]
_Wanted = tuple[str, Box, Any]  # a key, a block of its tensor, and the tensor to read it into or None for a new one


class Source:
    """Opening and `fill` are collectives."""

    path: Path
    contents: Any

    def fill(self, requests: list[Request], checks_first: bool = False) -> None:
        """With `checks_first`, a read that fails leaves every part as it was."""
        raise NotImplementedError

    def refuse_shards(self, names: list[str]) -> None:
        if names:
            raise FsdpCompatError(f"{self.path} holds only one rank's part of {listed(names)}. {WAY_OUT}")


class WholeSource(Source):
    """Files with whole tensors. Only rank 0 needs to see them: it maps them and sends one tensor at a time."""

    def __init__(self, path: Path, device: Device, convert: Callable[[Any], Any] = lambda contents: contents) -> None:
        self.path, self._device = path, device
        self._tensors: list[Any] = []
        failure = f"{path} is truncated or damaged. {WAY_OUT} Reading it gave"
        self.contents = as_rank_0_sees(lambda: self._describe(convert(_read_whole(path))), failure)

    def fill(self, requests: list[Request], checks_first: bool = False) -> None:
        for stored, part in requests:
            whole = torch.empty(stored.shape, dtype=stored.dtype, device=self._device)
            if dist.get_rank() == 0:
                whole.copy_(self._tensors[stored.key])
            if whole.numel():
                dist.broadcast(as_bytes(whole), src=0)
                part.fill(part.box.cut(whole))

    def _describe(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._describe(item) for key, item in value.items()}
        if not torch.is_tensor(value):
            return value
        if not value.dim():
            return value.detach().clone()
        self._tensors.append(value)
        return Stored(len(self._tensors) - 1, tuple(value.shape), value.dtype, is_dtensor(value))


def _read_whole(path: Path) -> Any:
    if path.name.endswith(".index.json"):
        pieces = sorted(set(json.loads(path.read_text())["weight_map"].values()))
        return {key: value for piece in pieces for key, value in _read_whole(path.with_name(piece)).items()}
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    # As strict as the installed libraries are when they read this file.
    strict = versions.matches(torch=Range("2.6")) or versions.matches(accelerate=Range("1.7"))
    return torch.load(str(path), map_location="cpu", mmap=True, weights_only=strict)


class ShardedSource(Source):
    """A torch.distributed.checkpoint folder, from any number of ranks. Each rank reads the blocks that it needs."""

    def __init__(self, path: Path) -> None:
        metadata = self.check(path)
        self.path, self._reader, self._entries = path, FileSystemReader(path), metadata.state_dict_metadata
        self._reader.set_up_storage_reader(metadata, dist.get_rank() == 0)
        flat = {
            key: Stored(key, tuple(entry.size), entry.properties.dtype)
            for key, entry in self._entries.items()
            if isinstance(entry, TensorStorageMetadata) and entry.size
        }
        small = [key for key in self._entries if key not in flat]
        with self._reading():
            flat.update(zip(small, self._read([(key, Box((), ()), None) for key in small]), strict=True))
        self.contents = dcp.unflatten_state_dict({key: flat[key] for key in self._entries}, metadata.planner_data)

    def fill(self, requests: list[Request], checks_first: bool = False) -> None:
        batches = list(_batches(requests))
        blocks: list[Any] = []
        if checks_first:
            with self._reading():
                for batch in reversed(batches):
                    blocks = self._read([(stored.key, part.box, None) for stored, part in batch])
        with self._reading():
            for batch in batches:
                if not blocks:  # the check leaves those of the first batch
                    blocks = self._read([(stored.key, part.box, _own_block(part)) for stored, part in batch])
                for _, part in batch:
                    if (block := blocks.pop(0)) is not _own_block(part):
                        part.fill(block)

    @classmethod
    def check(cls, path: Path) -> Any:
        """Return the folder's metadata, or raise if it or a file that it lists is damaged."""
        with failing_together(f"{path / '.metadata'} is missing or damaged. {WAY_OUT} Reading it gave"):
            metadata = FileSystemReader(path).read_metadata()
        raise_together(cls._damaged_file(path, metadata.storage_data))
        return metadata

    @staticmethod
    def _damaged_file(path: Path, storage: dict[Any, Any]) -> str | None:
        """The ranks share out the files to check."""
        ends: dict[str, int] = {}
        for place in storage.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name in sorted(ends)[dist.get_rank() :: dist.get_world_size()]:
            file = path / name
            if not file.is_file():
                return f"The shard file {file} is missing. {WAY_OUT}"
            if (size := file.stat().st_size) < ends[name]:
                return f"The shard file {file} is truncated: it has {size} of {ends[name]} bytes. {WAY_OUT}"
        return None

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return failing_together(f"{self.path} is damaged. {WAY_OUT} Reading it gave")

    def _read(self, wanted: list[_Wanted]) -> list[Any]:
        planner = _Destinations(self._entries, wanted)
        self._reader.read_data(LoadPlan(planner.items), planner).wait()
        return planner.results


def _own_block(part: Part) -> Any:
    """Return the tensor to read straight into, or None if the part has to be cut from its block."""
    local = local_part(part.local)
    return None if isinstance(part, FlatPart) or tuple(local.shape) != part.box.sizes else local


def _batches(requests: list[Request]) -> Iterator[list[Request]]:
    """Each is small enough that the host never holds much of a rank's share."""
    batch: list[Request] = []
    size = 0
    for stored, part in requests:
        batch.append((stored, part))
        size += math.prod(part.box.sizes) * stored.dtype.itemsize
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Destinations:
    """The half of a LoadPlanner that a storage reader calls."""

    def __init__(self, entries: dict[str, Any], wanted: list[_Wanted]) -> None:
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        self.items: list[Any] = []
        self.results: list[Any] = []
        self._places: dict[int, int] = {}
        for key, box, block in wanted:
            entry = entries[key]
            if isinstance(entry, TensorStorageMetadata):
                if block is None:
                    block = torch.empty(box.sizes, dtype=entry.properties.dtype, device="cpu")
                chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
                items = create_read_items_for_chunk_list(key, entry, [chunk]) if block.numel() else []
                if sum(math.prod(item.lengths) for item in items) < block.numel():
                    raise FsdpCompatError(f"a part of {key} is in no shard file")
            else:
                items = dcp.create_read_items(key, entry, None)
            self._places.update({id(item): len(self.results) for item in items})
            self.items += items
            self.results.append(block)

    def resolve_tensor(self, item: Any) -> Any:
        return Box(tuple(item.dest_offsets), tuple(item.lengths)).cut(self.results[self._places[id(item)]])

    def commit_tensor(self, item: Any, tensor: Tensor) -> None:
        pass

    def load_bytes(self, item: Any, value: io.BytesIO) -> None:
        # As torch's own planner reads them; the folder's .metadata is a pickle in any case.
        self.results[self._places[id(item)]] = torch.load(value, map_location="cpu", weights_only=False)


def as_rank_0_sees(question: Callable[[], Any], failure: str = "looking at the checkpoint failed") -> Any:
    """Give all ranks one answer about files that some of them may not see. This is a collective."""
    answer = None
    with failing_together(failure):
        if dist.get_rank() == 0:
            answer = question()
    return from_first_rank(answer)


def first_existing(paths: Iterable[Path]) -> tuple[Path, bool] | None:
    """Return the first of these that rank 0 sees, and whether it is a folder. This is a collective."""
    return as_rank_0_sees(lambda: next(((path, path.is_dir()) for path in paths if path.exists()), None))


def open_first(paths: Iterable[Path], device: Device) -> Source | None:
    """Open the first of these files and folders that exists. This is a collective."""
    found = first_existing(paths)
    if found is None:
        return None
    path, is_folder = found
    return ShardedSource(path) if is_folder else WholeSource(path, device)


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
