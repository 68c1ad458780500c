"""Since transformers 5.23, Trainer hands the model `num_items_in_batch` as a float.

FSDP's mixed precision casts every float input, so the loss's divisor is rounded to bf16, and in fp16 it is infinite
above 65,504 tokens, which makes the loss zero. The patch turns the count back into an integer. Delete it when Trainer
keeps the count out of that cast.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.token_counts import shards_data_only


def count_items(original: Original, trainer: Any, batch_samples: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    count = original(trainer, batch_samples, *args, **kwargs)
    # Where ranks share a batch, the count can be a fraction.
    if not (torch.is_tensor(count) and count.is_floating_point() and shards_data_only(trainer)):
        return count
    dtype = getattr(trainer.accelerator.state.fsdp_plugin.mixed_precision_policy, "param_dtype", None)
    if dtype in (None, torch.float32):
        return count
    # Reading the count would wait for the device. The labels' sizes say whether it can be too large for the dtype.
    most = sum(batch["labels"].numel() for batch in batch_samples if "labels" in batch) * trainer.args.world_size
    if most > 2 / torch.finfo(dtype).eps:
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
