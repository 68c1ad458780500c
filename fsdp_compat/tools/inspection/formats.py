"""Lists what safetensors files, torch.save's files and distributed checkpoints hold. No tensor is read yet."""

import collections
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from fsdp_compat.fsdp.weights import pickled
from fsdp_compat.tools.inspection.faults import Fault, Flaw, reading
from fsdp_compat.tools.inspection.stored import Shape, StoredPiece, StoredTensor, of_all_ranks
from fsdp_compat.tools.inspection.unpickling import Archive, Unpickler

Key = tuple[str, ...]  # the path to a value through nested dicts and lists
Contents = dict[Key, Any]  # a StoredTensor for each tensor, and other values as they are

SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
}


def contents_of(path: Path) -> Contents:
    """Raises a Fault if the file or folder cannot be listed."""
    with reading(path.name):
        if path.is_dir():
            return _distributed(path)
        if path.name.endswith(".index.json"):
            return _indexed(path)
        if path.suffix == ".safetensors":
            return _safetensors(path)
        archive = Archive(path)
        return dict(_leaves(archive.contents, (), archive, set()))


def contents_of_ranks(files: list[Path]) -> Contents:
    """The files must be in the order of their ranks. What is no tensor comes from the first that has it."""
    parts = collections.defaultdict(list)
    for file in files:
        for key, value in contents_of(file).items():
            parts[key].append(value)
    return {
        key: of_all_ranks(got) if all(isinstance(v, StoredTensor) for v in got) else got[0]
        for key, got in parts.items()
    }


def json_in(file: Path) -> dict[str, Any]:
    """As strict as the libraries' loaders are. Raises a Fault."""
    with reading(file.name):
        return {**json.loads(file.read_text(encoding="utf-8"))}


def _safetensors(file: Path) -> Contents:
    file.open("rb").close()  # safetensors calls every failure to open a missing file
    opened, contents = safe_open(file, "pt"), {}
    for name in opened.keys():  # noqa: SIM118 (it is no dict)
        entry = opened.get_slice(name)
        if entry.get_dtype() not in SAFETENSORS_DTYPES:
            raise NotImplementedError(f"the dtype {entry.get_dtype()}")
        read = functools.partial(opened.get_tensor, name)
        contents[name] = StoredTensor.plain(tuple(entry.get_shape()), SAFETENSORS_DTYPES[entry.get_dtype()], read)
    return {(name,): stored for name, stored in contents.items()}


def _indexed(index: Path) -> Contents:
    places = json_in(index)["weight_map"]
    _require({name: [(file, 0)] for name, file in places.items()}, index.parent)
    contents: Contents = {}
    for file in sorted(set(places.values())):
        if file.endswith(".index.json"):
            raise ValueError(f"it lists the index {file}")
        contents |= contents_of(index.with_name(file))
    if lacking := [name for name in places if (name,) not in contents]:
        raise Fault(Flaw.MISSING_TENSORS, "the index lists them, and its files lack them", lacking)
    return contents


def _distributed(folder: Path) -> Contents:
    """torch's own reader would run the pickles in the folder."""
    files = sorted(folder.glob("*.metadata"))  # one for each rank, if they saved without collectives
    if not files:
        raise Fault(Flaw.UNFINISHED, "it has no .metadata, which is written last")
    contents: Contents = {}
    for file in files:
        with file.open("rb") as stream:
            metadata = Unpickler(stream).load().fields
        for key, value in _described(metadata, folder):
            is_more = key in contents and isinstance(value, StoredTensor) and len(value.pieces[0].shape) > 0
            contents[key] = of_all_ranks([contents[key], value]) if is_more else value
    return contents


def _described(metadata: dict[str, Any], folder: Path) -> Iterator[tuple[Key, Any]]:
    records: dict[str, dict[Any, Any]] = collections.defaultdict(dict)
    for index, record in metadata["storage_data"].items():
        if record.fields.get("transform_descriptors"):
            raise NotImplementedError("compressed or encrypted records")
        records[index.fields["fqn"]][index.fields.get("offset")] = record.fields
    ends = {
        name: [(r["relative_path"], r["offset"] + r["length"]) for r in at.values()] for name, at in records.items()
    }
    _require(ends, folder)
    for name, entry in metadata["state_dict_metadata"].items():
        key = tuple(map(str, (metadata["planner_data"] or {}).get(name, (name,))))
        if "chunks" not in entry.fields:
            (record,) = records[name].values()
            archive = _archive(folder, record)
            yield from _leaves(archive.contents, key, archive, set())
            continue
        dtype, pieces = entry.fields["properties"].state[0], []
        for chunk in (chunk.fields for chunk in entry.fields["chunks"]):
            record = records[name][chunk["offsets"]]
            shape = _possible(name, chunk["sizes"], dtype, record["length"])
            pieces.append(StoredPiece(chunk["offsets"], shape, functools.partial(_block, folder, record, shape)))
        yield key, _declared(name, entry.fields["size"], dtype, pieces)


def _require(ends: dict[str, list[tuple[str, int]]], folder: Path) -> None:
    """Each tensor needs some files in the folder, each up to some byte."""
    files = {file for needs in ends.values() for file, _ in needs}
    if outside := [file for file in files if Path(file).name != file]:
        raise ValueError(f"it lists {outside[0]}, which is outside its folder")
    sizes = {file: (folder / file).stat().st_size if (folder / file).is_file() else -1 for file in files}
    short = [(name, file) for name, needs in ends.items() for file, end in needs if sizes[file] < end]
    if short:
        is_missing = any(sizes[file] < 0 for _, file in short)
        states = sorted({f"{file} is {'not there' if sizes[file] < 0 else 'cut short'}" for _, file in short})
        tensors = list(dict.fromkeys(name for name, _ in short))
        raise Fault(Flaw.MISSING_FILE if is_missing else Flaw.TRUNCATED, ", ".join(states), tensors)


def _archive(folder: Path, record: dict[str, Any]) -> Archive:
    with (folder / record["relative_path"]).open("rb") as file:
        file.seek(record["offset"])
        data = file.read(record["length"])
    try:
        return Archive(data)
    except Exception as error:  # all its bytes are there, so some have changed
        raise Fault(Flaw.CHANGED, f"a record in {record['relative_path']} cannot be read") from error


def _block(folder: Path, record: dict[str, Any], shape: Shape) -> Any:
    archive = _archive(folder, record)
    if (view := pickled.tensor_of(archive.contents)).shape != shape:
        raise Fault(Flaw.CHANGED, f"{record['relative_path']} is not the file that .metadata describes")
    return archive.tensor(view)


def _leaves(value: Any, key: Key, archive: Archive, seen: set[int]) -> Iterator[tuple[Key, Any]]:
    name = ".".join(key)
    if isinstance(tensor := pickled.tensor_of(value), pickled.View):
        piece = _piece(name, (), tensor, archive)
        yield key, StoredTensor.plain(piece.shape, tensor.dtype, piece.read)
    elif tensor:
        pieces = [_piece(name, place, view, archive) for place, view in tensor.blocks.items()]
        yield key, _declared(name, tensor.shape, tensor.dtype, pieces)
    elif not value or not isinstance(value, dict | list | tuple):
        yield key, value
    elif id(value) not in seen:  # a container may hold itself
        seen.add(id(value))
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, str(part) if isinstance(part, str | int) else "?"), archive, seen)


def _piece(name: str, place: tuple[Any, ...], view: pickled.View, archive: Archive) -> StoredPiece:
    return StoredPiece(
        place, _possible(name, view.shape, view.dtype, archive.size), functools.partial(archive.tensor, view)
    )


def _declared(name: str, shape: Shape, dtype: Any, pieces: list[StoredPiece]) -> StoredTensor:
    if any(all(piece.shape) and not len(piece.place) == len(piece.shape) == len(shape) for piece in pieces):
        raise ValueError(f"the pieces of {name} have another number of dimensions")
    return StoredTensor(
        _possible(name, shape, dtype, 2**42), dtype, pieces, is_declared=True
    )  # other files have the rest


def _possible(name: str, shape: Shape, dtype: Any, room: int) -> Shape:
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"the shape of {name} is not made of sizes")
    if math.prod(shape) * dtype.itemsize > room:
        raise Fault(Flaw.ABSURD, f"its shape {list(shape)} needs more bytes than there can be", [name])
    return tuple(shape)
