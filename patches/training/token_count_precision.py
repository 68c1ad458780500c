"""Since transformers 5.23, Trainer hands the model `num_items_in_batch` as a float.

FSDP's mixed precision casts every float input, so the loss's divisor is rounded to bf16, and in fp16 it is infinite
above 65,504 tokens, which makes the loss zero. The patch turns the count back into an integer. Delete it when Trainer
keeps the count out of that cast.
"""

import itertools
from typing import Any

from fsdp_compat.engine.messages import announce, is_announced
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.token_counts import shards_data_only

_counts = itertools.count(1)


def count_items(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    count = original(trainer, *args, **kwargs)
    # Where ranks share a batch, the count can be a fraction.
    if not (torch.is_tensor(count) and count.is_floating_point() and shards_data_only(trainer)):
        return count
    dtype = getattr(trainer.accelerator.state.fsdp_plugin.mixed_precision_policy, "param_dtype", None)
    if dtype in (None, torch.float32):
        return count
    # Looking waits for the device, so it is done ever more seldom.
    if not is_announced(PATCH.id) and next(_counts).bit_count() == 1 and (count.to(dtype) != count).any():
        announce(PATCH.id, "mixed precision does not round the token count that divides the loss")
    return count.long()


PATCH = Patch(
    id="token-count-precision",
    fixes="mixed precision does not round the token count that Trainer divides the loss by",
    symptom="With fp16=True under FSDP the loss is 0 for large batches; with bf16=True it is off by up to 0.4%",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("5.23.0")},
    targets=(Wrap("transformers.trainer", "Trainer._get_num_items_in_batch", count_items),),
)
