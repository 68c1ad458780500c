"""How `from_pretrained` has sharded or split a model, as its config and plan say. Imports no torch."""

from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.versions import Range

_DTENSOR_STYLES = {"colwise", "rowwise", "colwise_rep", "rowwise_rep", "sequence_parallel", "replicate"}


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


def splits_into_dtensors(model: Module) -> bool:
    """Is this the tensor parallelism of transformers 4, with a plan in which every split weight is a DTensor?"""
    styles = set((getattr(model, "_tp_plan", None) or {}).values())
    is_split = (getattr(model, "_tp_size", None) or 1) > 1 and config_of(model) is None
    return is_split and styles <= _DTENSOR_STYLES and versions.matches(transformers=Range(fixed="5.0.0"))


def shards_without_accelerate(trainer: Trainer) -> bool:
    """Trainer then runs none of its code for FSDP, and treats the model much as one process's."""
    return not getattr(trainer, "is_fsdp_enabled", False) and is_loaded_sharded(trainer.model)
