"""Writes safetensors files a tensor at a time. The library's own writer needs all of a file in memory."""

import itertools
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fsdp_compat.fsdp.weights.parts import as_bytes
from fsdp_compat.tools.inspection.faults import Refusal
from fsdp_compat.tools.inspection.formats import SAFETENSORS_DTYPES
from fsdp_compat.tools.inspection.stored import Shape

FILE_BYTES = 5 * 10**9
_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def write_safetensors(folder: Path, stem: str, plan: dict[str, tuple[Shape, Any]], tensors: Iterator[Any]) -> None:
    """`tensors` gives those of the plan in its order. A large model gets several files; peft reads only one."""
    headers: list[dict[str, Any]] = [{}]
    end = total = 0
    for key, (shape, dtype) in plan.items():
        if dtype not in _NAMES:
            raise Refusal(f"safetensors has no {dtype}, which is the type of {key}")
        size = math.prod(shape) * dtype.itemsize
        if end and end + size > FILE_BYTES and stem != "adapter_model":
            headers.append({})
            end = 0
        headers[-1][key] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [end, end + size]}
        end, total = end + size, total + size
    places: dict[str, str] = {}
    for number, header in enumerate(headers, 1):
        name = f"{stem}-{number:05}-of-{len(headers):05}.safetensors" if headers[1:] else f"{stem}.safetensors"
        places |= dict.fromkeys(header, name)
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        # The next tensor is read and checked while this one is written.
        with (folder / name).open("wb") as file, ThreadPoolExecutor(1) as writer:
            pending = writer.submit(file.write, len(text).to_bytes(8, "little") + text)
            for tensor in itertools.islice(tensors, len(header)):
                pending.result()
                pending = writer.submit(file.write, as_bytes(tensor).numpy())
            pending.result()
    if headers[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
