"""Indexing a DTensor's sharded dimension gathers a copy, so `weight[row].zero_()` and `weight[:n] = 0` change nothing.

torch and transformers zero an embedding's padding row in that way, so a model that is initialized after sharding has a
random one. Here such a write reaches the shards of an FSDP2 model's weights and gradients. Delete this patch when
DTensor writes through its views, or refuses to.
"""

from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import tensor_table
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.targets import FSDP2_GROUP
from fsdp_compat.fsdp.tensors import is_dtensor


def make_group(original: Original, group: Any, /, *args: Any, **kwargs: Any) -> None:
    from fsdp_compat.features.loading.indexed_writes import watch

    original(group, *args, **kwargs)
    for mesh in {shard.device_mesh for shard in shards_of(group) if is_dtensor(shard)}:
        watch(mesh)


PATCH = Patch(
    id="indexed-writes",
    fixes="a write to some rows of an FSDP2 weight or gradient, such as zeroing a padding row, takes effect",
    symptom="After fully_shard, weight[padding_idx].zero_() or weight[:n] = 0 changes nothing",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.6")},
    collective="only in an assignment to rows, which stock gathers for or refuses: a meeting and an all-gather",
    upstream="https://github.com/NVIDIA-NeMo/Automodel/pull/3808",
    targets=(Wrap(FSDP2_GROUP, "FSDPParamGroup.__init__", make_group), tensor_table.SWAPS),
)
