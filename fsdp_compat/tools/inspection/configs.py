"""Finds the configs that say what a save should hold: those of --model, or else those beside the save."""

import functools
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from fsdp_compat.tools.inspection.faults import Fault, Flaw, Refusal
from fsdp_compat.tools.inspection.formats import json_in

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
COMPANIONS = (  # the small files that go with a model
    *("generation_config.json", "*processor_config.json", "chat_template.*", "*.model", "vocab.*", "merges.txt"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
# Each of these takes time to build, even on the meta device.
_MOST = {"_layers": 4096, "n_layer": 4096, "depth": 4096, "depths": 4096, "_experts": 2**16, "num_labels": 10**6}


class Configs:
    def __init__(self, beside: Path, given: Path | None) -> None:
        self.beside, self.folders = beside, [given, beside] if given else [beside]

    def file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)


def settings_in(file: Path) -> dict[str, Any]:
    """Raises a Fault if the config is damaged, or would take for ever to build."""
    settings = json_in(file)
    waiting = list(settings.items())
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.items() if isinstance(value, dict) else [(name, item) for item in value]
        elif isinstance(value, int) and any(name.endswith(end) and value > most for end, most in _MOST.items()):
            raise Fault(Flaw.ABSURD, f"{file.name} has {name} = {value:,}")
    return settings


def given_folder(model: str | None, with_companions: bool = False) -> Path | None:
    """The folder of --model."""
    if model is None:
        return None
    folder = folder_of(model, with_companions)
    for file in filter(Path.is_file, (folder / CONFIG, folder / ADAPTER_CONFIG)):
        try:
            settings_in(file)
        except Fault as fault:
            raise Refusal(f"--model {model} is of no use: {fault.detail}") from None
    return folder


@functools.cache
def folder_of(model: str, with_companions: bool = False) -> Path:
    """The folder of this name, or one with the configs of this model of the Hub. No weights are fetched."""
    try:
        patterns = [CONFIG, ADAPTER_CONFIG, *COMPANIONS * with_companions]
        folder = Path(model if Path(model).exists() else snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the types differ between the client's releases
        raise Refusal(f"{model} is no folder, and cannot be fetched from the Hub ({type(error).__name__})") from None
    if not (folder / CONFIG).is_file() and not (folder / ADAPTER_CONFIG).is_file():
        raise Refusal(f"{model} is not a folder with a {CONFIG} or an {ADAPTER_CONFIG}")
    return folder
