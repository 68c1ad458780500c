"""Opens torch.save's archives and plain pickles, with a stand-in for every class and function that they name.

`weights_only` would refuse shards, random states and a sharded checkpoint's metadata, and is unsafe before torch 2.6.
"""

import io
import pickle
import types
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from fsdp_compat.fsdp.weights.pickled import StandIn, View
from fsdp_compat.tools.inspection.faults import Fault, Flaw

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Unpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if name == "getattr":  # how a pickle names a nested class
            return lambda _, inner: type(inner, (StandIn,), {})
        return type(name, (StandIn,), {})


_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)


class Archive:
    """A file from torch.save, which is mapped and not read, or one such record of a sharded checkpoint."""

    def __init__(self, source: Path | bytes) -> None:
        is_file = isinstance(source, Path)
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as stream:
            if stream.read(1) == pickle.PROTO:
                raise NotImplementedError("a bare pickle, as torch wrote before 1.6")
            self.size = stream.seek(0, io.SEEK_END)
            with zipfile.ZipFile(stream) as archive:
                self._checksums = self._checked(archive)
            stream.seek(0)
            options = {"map_location": "cpu", "pickle_module": _PICKLE, "weights_only": False, "mmap": is_file}
            self.contents = torch.load(str(source) if is_file else stream, **options)

    def tensor(self, view: View) -> Any:
        """The tensor, if the bytes of its storage have a checksum that the archive lists."""
        data = torch.empty(0, dtype=torch.uint8).set_(view.storage.untyped())
        if not len(data):
            return torch.empty(0, dtype=view.dtype).view(view.shape)
        if self._checksums and (len(data), zlib.crc32(data.numpy())) not in self._checksums:
            raise Fault(Flaw.CHANGED, "the CRC-32 is not the one that was saved")
        return data.view(view.dtype).as_strided(view.shape, view.strides, view.offset)

    def _checked(self, archive: zipfile.ZipFile) -> set[tuple[int, int]]:
        """The size and CRC-32 of each record, or none if torch was told to write none."""
        records = archive.infolist()
        if any(record.filename.endswith("/constants.pkl") for record in records):  # torch.load would run it
            raise NotImplementedError("TorchScript")
        if any(record.compress_type != zipfile.ZIP_STORED for record in records):
            raise NotImplementedError("compressed records")
        if (declared := sum(record.file_size for record in records)) > self.size:
            raise Fault(Flaw.ABSURD, f"an archive of {self.size:,} bytes declares {declared:,}")
        if not any(record.CRC for record in records):
            return set()
        try:
            for record in records:
                if record.filename.split("/")[1:-1] != ["data"]:  # a tensor is checked when it is read
                    archive.read(record)
        except zipfile.BadZipFile as error:
            raise Fault(Flaw.CHANGED, str(error)) from None
        return {(record.file_size, record.CRC) for record in records}
