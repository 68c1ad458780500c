"""Holds a gathered model in a nameless file, whose pages the system can drop, where memory would not do."""

import contextlib
import mmap
import tempfile
from pathlib import Path
from typing import IO, Any

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.features.checkpoints import host_memory, room
from fsdp_compat.fsdp.weights.parts import as_bytes
from fsdp_compat.ranks.agreement import on_any_rank, raise_together
from fsdp_compat.ranks.heartbeat import beating

_ALIGNMENT = 64


class Spill(contextlib.ExitStack):
    """Uses the disk for a model that takes several files or half of the free memory, if it has room for it twice.

    It never raises for the disk's sake, since the other ranks are in the middle of a gather. With a folder, every rank
    of the group must make one and `put` each tensor. A rank that keeps nothing gives 0 as the size and puts None.
    """

    def __init__(self, folder: Any, size: int, file_size: int | str | None, group: Any = None) -> None:
        super().__init__()
        self._kept: dict[Any, Any] = {}
        self._places: dict[Any, tuple[int, Any, Any]] = {}
        self._file: IO[bytes] | None = None
        if folder is not None and size:
            with contextlib.suppress(OSError, ValueError):
                self._open(Path(folder), size, file_size)
        self._group = group
        self._is_paced = folder is not None and on_any_rank(self._file is not None, group)
        if self._is_paced:
            self.enter_context(beating(group))

    def _open(self, folder: Path, size: int, file_size: int | str | None) -> None:
        from accelerate.utils import convert_file_size_to_int

        is_large = size > host_memory.available() / 2 or (file_size and size > 4 * convert_file_size_to_int(file_size))
        if is_large and room.borrow(there := room.nearest_folder(folder), 2.2 * size):
            file = self.enter_context(tempfile.TemporaryFile(dir=there, buffering=0))  # noqa: SIM115
            file.write(bytes(_ALIGNMENT))
            _mapped(file).close()  # some mounts cannot
            self._file = file

    def put(self, key: Any, tensor: Tensor) -> None:
        if tensor is not None:
            self._keep(key, tensor)
        if self._is_paced:  # the others would wait for the disk in the next gather, whose timeout runs
            raise_together(None, self._group)

    def _keep(self, key: Any, tensor: Tensor) -> None:
        self._kept[key] = tensor
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if self._file is not None and tensor.numel() and is_dense and not tensor.is_meta:
            with contextlib.suppress(OSError):  # the tensor then stays in memory
                start = self._file.seek(-self._file.tell() % _ALIGNMENT, 1)
                unwritten = memoryview(as_bytes(tensor).numpy())
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
                self._kept[key], self._places[key] = None, (start, tensor.shape, tensor.dtype)

    def tensors(self) -> dict[Any, Any]:
        if self._file is not None:
            mapped = _mapped(self._file)
            for key, (start, shape, dtype) in self._places.items():
                self._kept[key] = torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=start).view(shape)
        return self._kept


def _mapped(file: IO[bytes]) -> mmap.mmap:
    """Linux refuses a private map that is larger than memory and swap, and some mounts refuse a shared one."""
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE)
    except OSError:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
