"""What the patches need to know about Trainer's `num_items_in_batch`."""

from typing import Any

from fsdp_compat.engine import this_process, versions
from fsdp_compat.engine.library_types import Device, Trainer
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp.distributed_config import config_of, is_loaded_sharded
from fsdp_compat.fsdp.units import is_sharded


def has_sharded_model(trainer: Trainer) -> bool:
    return has_fsdp(trainer) and is_sharded(trainer.model)


def has_fsdp(trainer: Trainer) -> bool:
    """From accelerate, or from `from_pretrained`."""
    return bool(trainer.is_fsdp_enabled) or is_loaded_sharded(trainer.model)


def keeps_rows_whole(trainer: Trainer) -> bool:
    """Does this Trainer use FSDP, with no context or sequence parallelism that cuts a row among ranks?"""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return getattr(config, "non_data_parallel_size", 1) == tensor_ranks(trainer) and has_fsdp(trainer)


def shards_data_only(trainer: Trainer) -> bool:
    """Does this Trainer use FSDP, with no other parallelism that shares a batch among ranks?"""
    return tensor_ranks(trainer) == 1 and keeps_rows_whole(trainer)


def tensor_ranks(trainer: Trainer) -> int:
    """How many neighbouring ranks accelerate gives the same batch, for tensor parallelism."""
    return getattr(getattr(trainer.accelerator, "parallelism_config", None), "tp_size", 1)


def loss_factor(trainer: Trainer) -> int:
    """What Trainer multiplies a loss by, where the count covers several ranks."""
    sharing = tensor_ranks(trainer)
    if sharing == 1:
        return trainer.args.world_size
    if versions.matches(transformers=Range("5.10.0")) or this_process.registry.is_on("tensor-parallel-loss"):
        return trainer.args.world_size // sharing
    return trainer.args.world_size


def input_dtype(trainer: Trainer) -> Any:
    """What FSDP's mixed precision casts float inputs to, if anything."""
    import torch

    if trainer.is_fsdp_enabled:
        return getattr(trainer.accelerator.state.fsdp_plugin.mixed_precision_policy, "param_dtype", None)
    return torch.bfloat16 if getattr(config_of(trainer.model), "fsdp_mixed_precision", False) else None


def multiplies_by_ranks(trainer: Trainer) -> bool:
    """Does the count cover several ranks? Trainer then multiplies the loss by their number."""
    return bool(getattr(trainer.args, "average_tokens_across_devices", False)) and trainer.args.world_size > 1


def watched(count: Any, device: Device, reads: list[str]) -> Any:
    """Return the count as a tensor that adds to `reads` each operation that reads its value."""
    import torch

    from fsdp_compat.fsdp.watched_tensor import Watched

    return count if isinstance(count, Watched) else Watched(torch.as_tensor(count, device=device), reads.append)
