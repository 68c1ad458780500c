"""What a model's `DistributedConfig` says of how `from_pretrained` has split it. Imports no torch."""

from typing import Any

from fsdp_compat.engine.library_types import Module, Trainer


def config_of(model: Module) -> Any:
    return getattr(getattr(model, "config", None), "distributed_config", None)


def size_of(config: Any, dimension: str) -> int:
    """Older releases lack some dimensions, and leave others at None."""
    return getattr(config, f"{dimension}_size", None) or 1


def data_ranks(config: Any) -> int:
    """How many ranks each get a batch of their own."""
    return size_of(config, "fsdp") * size_of(config, "dp_replicate")


def is_loaded_sharded(model: Module) -> bool:
    """Has `from_pretrained` applied FSDP? Another model may share the config, and then has no mesh."""
    return data_ranks(config_of(model)) > 1 and getattr(model, "_device_mesh", None) is not None


def shards_without_accelerate(trainer: Trainer) -> bool:
    """Trainer then runs none of its code for FSDP, and treats the model much as one process's."""
    return not getattr(trainer, "is_fsdp_enabled", False) and is_loaded_sharded(trainer.model)
