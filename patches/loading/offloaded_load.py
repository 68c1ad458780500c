"""With CPU offload, FSDP1 copies the weights to pinned memory at their first use, which may be a load.

Under NO_SHARD, and so on a single GPU, the load then fills the old tensor, and the first forward pass ends by going
back to the copy. This patch has the parameters point to the copy at once. Delete it when torch does.
"""

from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.offload import is_offloaded, use_pinned_weights
from fsdp_compat.fsdp.param_groups import has_shards, keeps_original_parameters
from fsdp_compat.fsdp.states import UnitState, groups_under


def first_use(root: UnitState) -> None:
    for handle in filter(is_offloaded, groups_under(root)):
        if keeps_original_parameters(handle) and not has_shards(handle):
            use_pinned_weights(handle)


PATCH = Patch(
    id="offloaded-load",
    fixes="weights that are loaded before the first pass last, with FSDP1's CPU offload and NO_SHARD",
    symptom="With CPU offload on one GPU or under NO_SHARD, a resumed run goes on from the initial weights",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=events.first_use(first_use, only=1),
)
