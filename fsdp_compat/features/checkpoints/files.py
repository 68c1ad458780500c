"""Where accelerate keeps a model and an optimizer in a checkpoint, and which calls the patches take over."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError, error_like
from fsdp_compat.engine.library_types import Device, FsdpPlugin, Module
from fsdp_compat.features.checkpoints.reading import WAY_OUT, Source, open_first
from fsdp_compat.features.checkpoints.writing import write_sharded, write_whole
from fsdp_compat.fsdp.units import compiled_module, is_sharded
from fsdp_compat.fsdp.weights.index import Layout

MODEL, OPTIMIZER = "pytorch_model_fsdp", "optimizer"


@dataclass(frozen=True)
class Place:
    """One model's or optimizer's place in a checkpoint folder."""

    folder: Path
    stem: str
    index: int
    sharded: bool  # the format that the job is set to write

    @classmethod
    def of(cls, plugin: FsdpPlugin, folder: str | os.PathLike[str], stem: str, index: int = 0) -> "Place":
        path = Path(folder)
        # accelerate also takes the sharded folder itself.
        parent = path.parent if path.name == f"{stem}_{index}" and (path / ".metadata").exists() else path
        return cls(parent, stem, index, "SHARDED" in str(plugin.state_dict_type))

    @property
    def full_file(self) -> Path:
        return self.folder / (f"{self.stem}_{self.index}.bin" if self.index else f"{self.stem}.bin")

    @property
    def sharded_folder(self) -> Path:
        return self.folder / f"{self.stem}_{self.index}"

    @property
    def paths(self) -> tuple[Path, Path]:
        """The job's own format comes first."""
        return (self.sharded_folder, self.full_file) if self.sharded else (self.full_file, self.sharded_folder)

    def write(self, contents: dict[str, Any]) -> None:
        if self.sharded:
            write_sharded({self._top_key: contents}, self.sharded_folder)
        else:
            write_whole(contents, self.full_file)

    def open(self, device: Device) -> Source | None:
        """Open whichever format is there. This is a collective."""
        source = open_first(self.paths, device)
        if source and source.path.name == self.sharded_folder.name:
            source.contents = source.contents.get(self._top_key, {})
        return source

    def missing(self, what: str, advice: str = "") -> FsdpCompatError:
        message = f"The checkpoint has no {what}: {self.paths[0]} is missing. {WAY_OUT}{advice}"
        return error_like(FileNotFoundError, message)

    @property
    def _top_key(self) -> str:
        return "model" if self.stem == MODEL else "optimizer"


class Call:
    """The arguments of one of accelerate's four functions that save and load an FSDP model and its optimizer."""

    def __init__(self, original: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._named = named = inspect.signature(original).bind(*args, **kwargs).arguments
        self.plugin, self.accelerator, self.model = named["fsdp_plugin"], named["accelerator"], named["model"]
        self.optimizer: Any = named.get("optimizer")
        # accelerate does not recognize a compiled peft model, so it writes, and expects, the whole of one.
        self.adapter_only = bool(named.get("adapter_only")) and compiled_module(self.model) is None

    def place(self, stem: str) -> Place:
        folder = self._named["output_dir" if "output_dir" in self._named else "input_dir"]
        return Place.of(
            self.plugin, folder, stem, self._named.get("model_index", self._named.get("optimizer_index", 0))
        )

    def layout(self, model: Module) -> Layout | None:
        return plain_layout(self.plugin, model, self._named.get("use_dcp", True))


def plain_layout(plugin: FsdpPlugin, model: Module, use_dcp: bool = True) -> Layout | None:
    """Return the model's layout, or None on every rank where accelerate's own code must do the work."""
    if not is_sharded(model) or has_per_rank_files(plugin, use_dcp):
        return None
    layout = Layout(model)
    return layout if layout.is_sharded and layout.group is None and layout.has_whole_shapes else None


def has_per_rank_files(plugin: FsdpPlugin, use_dcp: bool = True) -> bool:
    kind = str(plugin.state_dict_type)
    return "LOCAL" in kind or ("SHARDED" in kind and not use_dcp)
