"""With CPU offload, FSDP1 copies the weights to pinned memory at their first use, which may be a load.

Under NO_SHARD, and so on a single GPU, the load then fills the old tensor, and the first forward pass ends by going
back to the copy. This patch has the parameters point to the copy at once. Delete it when torch does.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.offload import is_offloaded, use_pinned_weights
from fsdp_compat.fsdp.param_groups import has_shards, keeps_original_parameters
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel


class Pinning(Handler):
    fsdp = 1

    @classmethod
    def start(cls, model: ShardedModel) -> "Pinning | None":
        offloaded = filter(is_offloaded, model.groups)
        handles = [handle for handle in offloaded if keeps_original_parameters(handle) and not has_shards(handle)]
        if model.has_run or not handles:
            return None
        note(PATCH.id, "the parameters are views of the pinned copy from their first use")
        for handle in handles:
            use_pinned_weights(handle)
        return cls(model)


def before_load(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    if (pinning := Pinning.of(module)) and not pinning.model.has_run:
        announce(PATCH.id, "with CPU offload, weights that are loaded before the first pass last")
    return result


PATCH = Patch(
    id="offloaded-load",
    fixes="weights that are loaded before the first pass last, with FSDP1's CPU offload and NO_SHARD",
    symptom="With CPU offload on one GPU or under NO_SHARD, a resumed run goes on from the initial weights",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.each_model(Pinning),
        Wrap("torch.distributed.fsdp._state_dict_utils", "_pre_load_state_dict_hook", before_load),
    ),
)
