"""`fully_shard` refuses a weight that is not contiguous, such as a transposed matrix or one in `channels_last`.

It copies every weight into its shards anyway, so here it is given a contiguous one. Two parameters on the same memory,
as a matrix and its transpose, are still refused: their shards would train apart. Delete this patch when FSDP2 takes
such weights.
"""

import weakref
from typing import Any

from fsdp_compat.engine.errors import error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.targets import FSDP2_PARAM

# For each storage that is still in use: where each sharded weight began, if it was strided, and if it trains.
_taken: "weakref.WeakKeyDictionary[Any, dict[int, tuple[bool, bool]]]" = weakref.WeakKeyDictionary()


def init_sharded_param(original: Original, owner: Any, /, param: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if type(param) is not torch.nn.Parameter or param.layout is not torch.strided or not param.numel():
        return original(owner, param, *args, **kwargs)
    is_strided, starts = not param.is_contiguous(), _taken.setdefault(param.untyped_storage(), {})
    was_strided, was_trainable = starts.get(param.storage_offset(), (None, False))
    if was_strided is not None and (is_strided or was_strided) and (param.requires_grad or was_trainable):
        raise error_like(
            NotImplementedError,
            f"A weight of shape {tuple(param.shape)} shares its memory with another, and one is not contiguous. "
            "FSDP2 would train the two apart. Keep one parameter, and transpose it in forward.",
        )
    starts[param.storage_offset()] = is_strided, param.requires_grad
    if not is_strided:
        return original(owner, param, *args, **kwargs)
    note(PATCH.id, "a weight that is not contiguous is sharded as a contiguous one")
    strided, param.data = param.data, param.data.contiguous()  # the user's functions may know it by identity
    try:
        return original(owner, param, *args, **kwargs)
    finally:
        param.data = strided


PATCH = Patch(
    id="strided-weights",
    fixes="FSDP2 shards a weight that is transposed, sliced or in channels_last",
    symptom="NotImplementedError: FSDP does not support non-contiguous parameters yet",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/torchtitan/pull/1180",
    targets=(Wrap(FSDP2_PARAM, "FSDPParam._init_sharded_param", init_sharded_param),),
)
