"""FSDP2 sends no weights from one replica to the others, nor does FSDP1 without `sync_module_states`.

Replicas that drew different initial weights keep them, and get the same averaged gradients. Here they compare a
checksum in the store as training begins, and take the first one's weights if it differs. Delete this patch when FSDP
does that.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import stored_shards
from fsdp_compat.fsdp.peers import replicas_of
from fsdp_compat.fsdp.states import UnitState, device_of, is_in_pass, is_root, param_groups, runs_on_copy, states_under
from fsdp_compat.fsdp.tensors import is_in_backward
from fsdp_compat.ranks.rendezvous import Meeting, has_peers, rendezvous

TRIES = "_fsdp_compat_replica_tries"
PATIENCE = 20.0  # one rank alone may run a replica that is whole; then the next pass tries again


def first_use(root: UnitState) -> None:
    vars(root)[TRIES] = 3
    compare(root)


def before_forward(state: UnitState, *_: Any) -> None:
    if vars(state).get(TRIES) and is_root(state) and not is_in_pass(state) and not runs_on_copy(state):
        compare(state)


def compare(root: UnitState) -> None:
    import torch
    import torch.distributed as dist

    if not torch.is_grad_enabled() or is_in_backward():
        return
    shards: dict[Any, list[Any]] = {}
    for state, group in [(one, group) for one in states_under(root) for group in param_groups(one)]:
        if (replicas := replicas_of(state, group)) is not None and has_peers(replicas):
            shards.setdefault(replicas, []).extend(one for one in stored_shards(group) if type(one) is torch.Tensor)
    tries, vars(root)[TRIES] = vars(root)[TRIES], 0
    for replicas, own in shards.items():
        samples = [shard[:: len(shard) // 4096 + 1].contiguous().view(torch.uint8).sum() for shard in own]
        checksum = repr(torch.stack(samples).tolist()) if samples else ""
        meeting = rendezvous("replicas", replicas).meet(lambda waited, _: waited < PATIENCE, checksum)
        if meeting is Meeting.MISSED:
            vars(root)[TRIES] = tries - 1
        elif meeting is Meeting.DIFFERED:
            announce(PATCH.id, "the replicas began with different weights, and all take the first one's")
            for shard in own:
                sent = shard.to(device_of(root))
                dist.broadcast(sent.view(torch.uint8), dist.get_global_rank(replicas, 0), group=replicas)
                shard.copy_(sent)


PATCH = Patch(
    id="replicas-start-apart",
    fixes="replicas that drew different initial weights train one model",
    symptom="With replicas and a seed for each rank, the saved model is worse than the training loss says",
    after=("stale-after-eval", "stale-after-step"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="only if the replicas differ: one broadcast of each shard, once",
    targets=(*events.first_use(first_use), *events.before_forward(before_forward)),
)
