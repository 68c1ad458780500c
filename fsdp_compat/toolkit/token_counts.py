"""What the patches need to know about Trainer's `num_items_in_batch`."""

import inspect
import re
from typing import Any

_PASSES_KEYWORDS_ON = re.compile(r"self\.loss_function\([^()]*\*\*\w*kwargs")


def shards_data_only(trainer: Any) -> bool:
    """Does this Trainer use FSDP, with no tensor, context or sequence parallelism that shares a batch among ranks?"""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shared = getattr(config, "non_data_parallel_size", 1) * (getattr(trainer.model, "_tp_size", None) or 1)
    return bool(trainer.is_fsdp_enabled) and shared == 1


def plainly_reads_the_count(model: Any) -> bool:
    """Does this model hand its keywords to transformers' own causal language-model loss, as most decoders do?"""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    try:
        source = inspect.getsource(model.forward)
    except (OSError, TypeError):
        return False
    return (
        bool(_PASSES_KEYWORDS_ON.search(source)) and getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    )
