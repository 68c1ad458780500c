"""FSDP1 turns hybrid sharding with one rank in each replica into NO_SHARD, and then reduces over that one rank.

Each replica so trains on its own batches. Here NO_SHARD runs over the replicas. Delete this patch when torch does that.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.peers import reduce_over_replicas
from fsdp_compat.fsdp.targets import FSDP1_INIT


def init_from_module(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(state.sharding_strategy, "name", None) == "NO_SHARD" and reduce_over_replicas(state):
        announce(PATCH.id, "with one rank in each replica, gradients are averaged over the replicas")
    return original(state, *args, **kwargs)


PATCH = Patch(
    id="hybrid-one-shard",
    fixes="hybrid sharding with one rank in each replica averages the gradients",
    symptom="After 'FSDP is switching to use `NO_SHARD`', the ranks' weights drift apart",
    signatures=(r"switching to use `NO_SHARD` instead of \S*HYBRID",),
    after=("hybrid-sync",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="the all-reduce of the gradients that was missing",
    targets=(Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),),
)
