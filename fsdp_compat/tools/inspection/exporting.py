"""Writes the model or adapter of a checkpoint into a new folder, which appears only when it is whole."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_compat.tools.inspection import folders
from fsdp_compat.tools.inspection.checkpoint import Checkpoint
from fsdp_compat.tools.inspection.configs import COMPANIONS, CONFIG, given_folder, settings_in
from fsdp_compat.tools.inspection.faults import Refusal
from fsdp_compat.tools.inspection.values import Reader, is_finite
from fsdp_compat.tools.inspection.weights import SavedWeights
from fsdp_compat.tools.inspection.writing import write_safetensors


def export(path: Path, out: Path, model: str | None = None, dtype: Any = None) -> list[str]:
    """Returns what there is to tell. Raises a Refusal, and leaves nothing, if the model is not wholly there."""
    own, numbered = folders.places_in(path)
    if os.path.lexists(out):
        raise Refusal(f"{out} exists, and is never overwritten; name a new folder")
    if out.resolve().is_relative_to(path.resolve()):
        raise Refusal(f"{out} lies inside {path}, which is never changed; name a folder outside it")
    checkpoint = Checkpoint(path if own else numbered[0], given_folder(model, with_companions=True))
    while True:  # a fault in the values shows only as they are read, and then the next copy has its turn
        try:
            weights = checkpoint.source()
        except Refusal as refusal:
            others = f". `inspect` tells more, and you can name another checkpoint in {path}" * bool(numbered)
            raise Refusal(f"{checkpoint.path}: {refusal}{others}") from None
        if reason := why_not_loadable(weights):
            raise Refusal(f"{checkpoint.path}: {reason}")
        if _attempt(checkpoint, weights, out, dtype):
            break
    skipped = [f"Passed over: {fault}" for fault in checkpoint.all_faults() if fault.file != weights.save.name]
    source = checkpoint.path / weights.save.name if checkpoint.is_folder else checkpoint.path
    done = f"Wrote {'an adapter' if weights.is_adapter else 'a model'} of {len(weights.tensors)} tensors to {out}"
    return [f"{done}, from {source}.", *skipped, *(f"Note: {note}" for note in weights.notes)]


def why_not_loadable(weights: SavedWeights) -> str | None:
    """from_pretrained needs a config, and only peft knows the keys of an adapter's file."""
    match = weights.match
    return match.why_not if not match.config or (weights.is_adapter and not match.expected) else None


def _attempt(checkpoint: Checkpoint, weights: SavedWeights, out: Path, dtype: Any) -> bool:
    # Wider types go first, so that every tensor in a file is aligned.
    dtypes = _dtypes(weights, dtype)
    weights.tensors = dict(sorted(weights.tensors.items(), key=lambda item: -dtypes[item[0]].itemsize))
    plan = {key: (stored.shape, dtypes[key]) for key, stored in weights.tensors.items()}

    def tensors() -> Iterator[Any]:
        for key, tensor in Reader(weights.save, weights.faults).weights(weights):
            if checkpoint.obstacles(weights):
                return
            cast = tensor.to(dtypes[key])
            if cast is not tensor and not is_finite(cast) and is_finite(tensor):
                raise Refusal(f"{key} has values that are too large for {dtype}; choose a wider --dtype")
            yield cast

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.unfinished-", dir=out.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        write_safetensors(folder, _stem(weights), plan, tensors())
        if checkpoint.obstacles(weights):
            return False
        _write_config(weights, folder, dtypes)
        for source in checkpoint.configs.folders:  # the run's own come last, and win
            for file in (file for pattern in COMPANIONS for file in source.glob(pattern) if file.is_file()):
                shutil.copyfile(file, folder / file.name)
        folder.rename(out)  # this fails if files have appeared there since
    return True


def _dtypes(weights: SavedWeights, dtype: Any) -> dict[str, Any]:
    expected = weights.match.expected
    dtypes = {key: stored.dtype for key, stored in weights.tensors.items()}
    if dtype is None:
        return dtypes
    if not expected:
        raise Refusal(f"--dtype cannot tell weights from scales and buffers, since {weights.match.why_not}; drop it")
    for key in dtypes:
        keeps = expected.name_of(key) in expected.buffers or any(part in key for part in expected.kept_in_fp32)
        dtypes[key] = dtype if dtypes[key].is_floating_point and not keeps else dtypes[key]
    return dtypes


def _stem(weights: SavedWeights) -> str:
    if weights.is_adapter:
        return "adapter_model"
    return "diffusion_pytorch_model" if "_diffusers_version" in _settings(weights) else "model"


def _settings(weights: SavedWeights) -> dict[str, Any]:
    assert weights.match.config
    return settings_in(weights.match.config)


def _write_config(weights: SavedWeights, folder: Path, dtypes: dict[str, Any]) -> None:
    """It names the class and the dtype that the tensors have, which a base model's config may not."""
    assert weights.match.config
    settings, name = _settings(weights), weights.match.config.name
    if name == CONFIG and weights.match.expected:
        largest = max(weights.tensors, key=lambda key: weights.tensors[key].numel * dtypes[key].is_floating_point)
        declared = [name.removeprefix("FSDP") for name in settings.get("architectures") or ()]
        settings["architectures"] = (weights.match.is_own and declared) or [weights.match.expected.architecture]
        settings.pop("quantization_config", None)
        for part in (settings, *(value for value in settings.values() if isinstance(value, dict))):
            part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, str(dtypes[largest]).removeprefix("torch."))
    (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
