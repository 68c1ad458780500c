"""Finds the model that a state dict belongs to, and the prefix that stands before its names."""

from dataclasses import dataclass
from pathlib import Path

from fsdp_compat.tools.inspection.configs import ADAPTER_CONFIG, CONFIG, Configs, folder_of, settings_in
from fsdp_compat.tools.inspection.expected import Expected, expected_of
from fsdp_compat.tools.inspection.faults import Fault, Refusal


@dataclass(frozen=True)
class NameMatch:
    config: Path | None = None  # the model's, or the adapter's
    is_own: bool = False  # that config lies beside the save
    expected: Expected | None = None
    why_not: str = ""  # why nothing is expected, and the way out
    prefix: str = ""


def match(keys: list[str], is_adapter: bool, configs: Configs | None) -> NameMatch:
    """Raises a Fault if a config is damaged."""
    config = configs.file(ADAPTER_CONFIG if is_adapter else CONFIG) if configs else None
    if not configs or not config:
        how = f"a folder that has the run's {ADAPTER_CONFIG}" if is_adapter else "the model's name or folder"
        return NameMatch(why_not=f"there is no config; give --model {how}")
    is_own, settings = config.parent == configs.beside, settings_in(config)
    if is_own and settings.get("quantization_config"):
        return NameMatch(config, is_own, why_not="the model is quantized")
    try:
        base = configs.file(CONFIG) or _base_config(settings)
        for prefix in _prefixes(keys):
            names = [key.removeprefix(prefix) for key in keys]
            expected = expected_of(base, config if is_adapter else None, names, is_own and not is_adapter)
            # Two models may share the name of a head, so another's config must know most of the names.
            if not names or len(expected.unknown(names)) < len(names) / (1 if is_own else 2):
                return NameMatch(config, is_own, expected, prefix=prefix)
    except Fault:
        raise
    except Refusal as error:
        return NameMatch(config, is_own, why_not=f"{error}; give --model the adapter's base model")
    except Exception as error:  # a model with code of its own, or of another library or release
        words = " ".join(str(error).split())
        return NameMatch(
            config, is_own, why_not=f"the model cannot be built here ({type(error).__name__}: {words:.100})"
        )
    return NameMatch(why_not=f"its names are not those of {config}; give --model the trained model's config")


def _base_config(adapter: dict[str, object]) -> Path:
    if not (name := adapter.get("base_model_name_or_path")):
        raise Refusal(f"{ADAPTER_CONFIG} names no base model")
    return folder_of(str(name)) / CONFIG


def _prefixes(keys: list[str]) -> list[str]:
    """Those that all keys share, shortest first: DDP, Lightning and a script's own wrapper each add one."""
    starts = ({"".join(f"{part}." for part in key.split(".")[:-1][:count]) for key in keys} for count in (1, 2, 3))
    return ["", *(shared.pop() for shared in starts if len(shared) == 1)]
