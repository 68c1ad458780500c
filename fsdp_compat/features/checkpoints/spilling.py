"""Holds a gathered model in a nameless file, whose pages the system can drop, where memory would not do."""

import contextlib
import mmap
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from fsdp_compat.fsdp.parts import as_bytes

_ALIGNMENT = 64


class Spill(contextlib.ExitStack):
    """Uses the disk for a model that takes several files or half of the free memory, if it has room for it twice.

    It never raises for the disk's sake, since the other ranks are in the middle of a gather.
    """

    def __init__(self, folder: Any, size: int, file_size: int | str | None) -> None:
        from accelerate.utils import convert_file_size_to_int

        super().__init__()
        self._kept: dict[Any, Any] = {}
        self._places: dict[Any, tuple[int, Any, Any]] = {}
        self._file: IO[bytes] | None = None
        if folder is None:
            return
        with contextlib.suppress(OSError, ValueError):
            is_large = size > psutil.virtual_memory().available / 2
            if is_large or (file_size and size > 4 * convert_file_size_to_int(file_size)):
                there = next(
                    path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.is_dir()
                )
                if shutil.disk_usage(there).free > 2.2 * size:
                    file = self.enter_context(tempfile.TemporaryFile(dir=there, buffering=0))  # noqa: SIM115
                    file.write(bytes(_ALIGNMENT))
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY).close()  # some mounts cannot
                    self._file = file

    def put(self, key: Any, tensor: Any) -> None:
        self._kept[key] = tensor
        if self._file is not None and tensor.numel() and type(tensor) is torch.Tensor and not tensor.is_meta:
            with contextlib.suppress(OSError):  # the tensor then stays in memory
                start = self._file.seek(-self._file.tell() % _ALIGNMENT, 1)
                unwritten = memoryview(as_bytes(tensor).numpy())
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
                self._kept[key], self._places[key] = None, (start, tensor.shape, tensor.dtype)

    def tensors(self) -> dict[Any, Any]:
        if self._file is not None:
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
            for key, (start, shape, dtype) in self._places.items():
                self._kept[key] = torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=start).view(shape)
        return self._kept
