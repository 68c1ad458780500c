"""transformers' sharded loading reads only a rank's own experts, and cannot stack them if the rank has none.

That happens wherever the last ranks' shards are empty, as with 8 experts on 16 ranks. Here such a rank converts the
first expert, which gives the dtype and device, and keeps none of it. Delete this patch when transformers converts
empty shards.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.tensors import is_dtensor, local_part


def read_piece(original: Original, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    piece = original(operation, *args, **kwargs)
    if piece is not None or operation._axis0_local_size:
        return piece
    note(PATCH.id, "a rank that holds no expert loads an empty shard")
    with overriding(operation, {"_axis0_offset": 0, "_axis0_local_size": 1}):
        return original(operation, *args, **kwargs)


def set_weight(original: Original, model: Module, target_name: str, param_value: Any, *args: Any, **kwargs: Any) -> Any:
    path, _, name = target_name.rpartition(".")
    held = model.get_submodule(path)._parameters.get(name)
    if is_dtensor(held) and local_part(held).shape[:1] == (0,) and param_value.shape[:1] == (1,):
        param_value = param_value[:0].clone()
    return original(model, target_name, param_value, *args, **kwargs)


PATCH = Patch(
    id="rank-without-experts",
    fixes="from_pretrained shards a mixture of experts over more ranks than get an expert",
    symptom="With DistributedConfig, the last ranks fail in from_pretrained: stack expects a non-empty TensorList",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"transformers": Range("5.15.0")},
    upstream="https://github.com/huggingface/transformers/pull/48237",
    targets=(
        Wrap("transformers.distributed.sharding_utils", "DtensorShardOperation.shard_tensor", read_piece),
        Wrap("transformers.core_model_loading", "set_param_for_module", set_weight),
    ),
)
