"""Reads the wrap policies of accelerate's FSDP plugin. Imports no torch at the top."""

import os

from fsdp_compat.engine.library_types import FsdpPlugin, Module

# For `Patch.needs`: a unit that stock did not make must not split a tie, be skipped or be recomputed from shards.
MAKE_NEW_UNITS_SAFE = (
    *("safe-fsdp1-units", "safe-fsdp2-units", "skipped-units", "skipped-units-fsdp1"),
    *("checkpointing-reentrant", "checkpointing-recompute", "checkpointing-use-cache", "checkpointing-dropout"),
)


def named_classes(plugin: FsdpPlugin) -> list[str] | None:
    """Before accelerate 0.34 the plugin has no such field and reads the environment when it wraps."""
    names = getattr(plugin, "transformer_cls_names_to_wrap", os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP"))
    return names.split(",") if isinstance(names, str) else names


def absent_classes(plugin: FsdpPlugin, model: Module) -> set[str]:
    """List the named classes that the model lacks, for which accelerate would raise."""
    return set(named_classes(plugin) or ()) - {type(module).__name__ for module in model.modules()}


def unresolved_policy(plugin: FsdpPlugin) -> str | None:
    """Return the name of the plugin's policy, if it has yet to be fitted to a model."""
    from torch.distributed.fsdp import wrap

    if plugin.auto_wrap_policy is None and not hasattr(plugin, "min_num_params"):
        return os.environ.get("FSDP_AUTO_WRAP_POLICY")
    if plugin.auto_wrap_policy is wrap.transformer_auto_wrap_policy:
        return "TRANSFORMER_BASED_WRAP"
    return "SIZE_BASED_WRAP" if plugin.auto_wrap_policy is wrap.size_based_auto_wrap_policy else None


def offloads() -> bool:
    """Does the job's FSDP plugin ask for CPU offload?"""
    from accelerate.state import AcceleratorState

    setting = getattr(AcceleratorState._shared_state.get("fsdp_plugin"), "cpu_offload", None)
    return bool(getattr(setting, "offload_params", False)) or type(setting).__name__ == "CPUOffloadPolicy"
