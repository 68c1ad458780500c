"""What the patches need to know about Trainer's `num_items_in_batch`."""

from typing import Any

from fsdp_compat.engine.library_types import Device, Trainer
from fsdp_compat.fsdp.units import is_sharded


def has_sharded_model(trainer: Trainer) -> bool:
    return bool(trainer.is_fsdp_enabled) and is_sharded(trainer.model)


def shards_data_only(trainer: Trainer) -> bool:
    """Does this Trainer use FSDP, with no tensor, context or sequence parallelism that shares a batch among ranks?"""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shared = getattr(config, "non_data_parallel_size", 1) * (getattr(trainer.model, "_tp_size", None) or 1)
    return bool(trainer.is_fsdp_enabled) and shared == 1


def multiplies_by_ranks(trainer: Trainer) -> bool:
    """Does the count cover several ranks? Trainer then multiplies the loss by their number."""
    return bool(getattr(trainer.args, "average_tokens_across_devices", False)) and trainer.args.world_size > 1


def watched(count: Any, device: Device) -> tuple[Any, list[str]]:
    """The count as a tensor, and a list that will receive each operation that reads its value."""
    import torch

    from fsdp_compat.fsdp.watched_tensor import Watched

    reads: list[str] = []
    return Watched(torch.as_tensor(count, device=device), reads.append), reads
