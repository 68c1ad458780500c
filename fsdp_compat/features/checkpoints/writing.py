"""Writes a full or a sharded checkpoint file. A failure raises on every rank."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType

from fsdp_compat.engine.errors import error_like
from fsdp_compat.features.checkpoints import host_memory
from fsdp_compat.features.checkpoints.gather import whole_on_cpu
from fsdp_compat.features.checkpoints.room import retrying
from fsdp_compat.features.checkpoints.spilling import Spill
from fsdp_compat.features.checkpoints.staging import staged_alone
from fsdp_compat.fsdp.weights.parts import Chunks, LazyPart, Part
from fsdp_compat.ranks.agreement import failing_together, raise_together
from fsdp_compat.ranks.heartbeat import beating


def write_whole(contents: dict[str, Any], file: Path) -> None:
    """Gather each Part in the nested dict, and write it all on rank 0."""
    retrying(lambda: _write_whole(contents, file), file.parent)


def _write_whole(contents: dict[str, Any], file: Path) -> None:
    writes = dist.get_rank() == 0
    parts: list[Part] = []
    _resolved(contents, parts.append, {})
    size = sum(math.prod(part.shape) * part.local.element_size() for part in parts if not isinstance(part, LazyPart))
    spills = writes and size > 0.8 * host_memory.available()  # torch.save makes no further copy
    with Spill(file.parent, size * spills, None) as spill:
        for part in parts:
            spill.put(id(part), whole_on_cpu(part, writes))
        wholes = spill.tensors()
    contents = _resolved(contents, lambda part: wholes.get(id(part)), {})
    with failing_together(f"writing {file} failed"):
        if writes:
            file.parent.mkdir(parents=True, exist_ok=True)
            with staged_alone(file.parent) if file.exists() else contextlib.nullcontext(file.parent) as folder:
                torch.save(contents, folder / file.name)


def write_sharded(contents: dict[str, Any], folder: Path) -> None:
    """Write each rank's share of each Part in the nested dict."""
    chunks: dict[int, Chunks] = {}

    def share(part: Part) -> Any:
        value = part.to_write()
        if not isinstance(value, Chunks):
            return value
        stand_in = torch.empty(0, dtype=value.dtype, device="cpu")
        chunks[id(stand_in)] = value
        return stand_in

    contents = _resolved(contents, share, {})
    with failing_together(f"writing {folder} failed"):
        folder.mkdir(parents=True, exist_ok=True)
    save = getattr(dcp, "save", None) or dcp.save_state_dict
    writer = _PatientWriter(folder)
    try:
        save(contents, storage_writer=writer, planner=_ChunkPlanner(chunks))
    except dcp.CheckpointException as error:  # raised on every rank, and not an Exception
        rank, (cause, _) = min(error.failures.items())
        shared = error_like(type(error), f"writing {folder} failed on rank {rank}: {type(cause).__name__}: {cause}")
        vars(shared).update(vars(error))
        raise shared from error
    with failing_together(f"writing {folder} failed"):
        if writer.write_metadata:
            writer.write_metadata()


def _resolved(value: Any, resolve: Any, done: dict[int, Any]) -> Any:
    """A Part that appears twice is resolved once, so ties last."""
    if isinstance(value, dict):
        return {key: _resolved(item, resolve, done) for key, item in value.items()}
    if isinstance(value, Part):
        if id(value) not in done:
            done[id(value)] = resolve(value)
        return done[id(value)]
    return value


class _PatientWriter(dcp.FileSystemWriter):
    """torch follows each write with a collective, in which the faster ranks would wait for the slowest disk."""

    write_metadata: Callable[[], None] | None = None  # left to the caller, on rank 0

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with beating():
                (written := super().write_data(*args, **kwargs)).wait()
        finally:
            raise_together(None)  # only to wait: torch passes a failure on
        return written

    def finish(self, *args: Any, **kwargs: Any) -> None:
        self.write_metadata = functools.partial(super().finish, *args, **kwargs)


class _ChunkPlanner(dcp.DefaultSavePlanner):
    """Writes some tensors as this rank's blocks of them, which is what a ShardedTensor's shards become."""

    def __init__(self, chunks: dict[int, Chunks]) -> None:
        super().__init__()
        self._chunks = chunks

    def create_local_plan(self) -> Any:
        plan, items = super().create_local_plan(), []
        for item in plan.items:
            chunks = self._chunks.get(id(self.state_dict[item.index.fqn]))
            if chunks is None:
                items.append(item)
                continue
            for offsets, sizes in (map(torch.Size, box) for box in chunks.blocks):
                place = ChunkStorageMetadata(offsets, sizes)
                data = dataclasses.replace(item.tensor_data, chunk=place, size=torch.Size(chunks.shape))
                index = MetadataIndex(item.index.fqn, offsets)
                items.append(dataclasses.replace(item, index=index, type=WriteItemType.SHARD, tensor_data=data))
        self.plan = dataclasses.replace(plan, items=items)
        return self.plan

    def lookup_object(self, index: Any) -> Any:
        if (chunks := self._chunks.get(id(self.state_dict[index.fqn]))) is None:
            return super().lookup_object(index)
        return next(_own_storage(block) for box, block in chunks.blocks.items() if box.offsets == tuple(index.offset))


def _own_storage(block: Any) -> Any:
    """The writer would copy a view of a larger storage, and keep each copy until it has ended."""
    if not block.is_cpu:
        return block
    first = block.storage_offset() * block.element_size()
    return block.new_empty(0).set_(block.untyped_storage()[first : first + block.nbytes], 0, block.shape)
