"""What the patches need to know about Trainer's `num_items_in_batch`."""

from typing import Any


def shards_data_only(trainer: Any) -> bool:
    """Does this Trainer use FSDP, with no tensor, context or sequence parallelism that shares a batch among ranks?"""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shared = getattr(config, "non_data_parallel_size", 1) * (getattr(trainer.model, "_tp_size", None) or 1)
    return bool(trainer.is_fsdp_enabled) and shared == 1
