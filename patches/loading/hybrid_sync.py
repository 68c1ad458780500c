"""Under hybrid sharding, `sync_module_states=True` does not reach the other replicas in full.

torch 2.1 broadcasts only within each replica. Later releases add a broadcast across replicas, but it skips the buffers,
which the first broadcast has marked as done. Ranks that started on meta then train with uninitialized rotary
frequencies. The patch sends what was left out. Delete it when torch 2.11 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, is_announced, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import broadcasts
from fsdp_compat.fsdp.targets import FSDP1_INIT
from fsdp_compat.ranks.agreement import from_every_rank

OWED, SENT = "_fsdp_compat_owes_replicas", "_fsdp_compat_sent_to_replicas"


def init_from_module(
    original: Original,
    state: Any,
    fully_sharded_module: Any,
    device_id: Any,
    param_init_fn: Any,
    sync_module_states: bool,
) -> Any:
    if sync_module_states and "HYBRID" in state.sharding_strategy.name:
        setattr(state, OWED, True)
    return original(state, fully_sharded_module, device_id, param_init_fn, sync_module_states)


def init_from_params(original: Original, state: Any, params: list[Any], fully_sharded_module: Any) -> Any:
    """Runs after torch's own broadcasts, while the parameters are still whole."""
    if vars(state).pop(OWED, False):
        replicas = broadcasts.sync_groups(state)[0]
        for buffer in fully_sharded_module.buffers():
            broadcasts.mark_sent(buffer, hasattr(buffer, SENT))
            setattr(buffer, SENT, True)
        unsent = [] if broadcasts.reaches_replicas() else params
        tensors = [*unsent, *(buffer for buffer in fully_sharded_module.buffers() if not broadcasts.is_sent(buffer))]
        before = [] if is_announced(PATCH.id) else [(tensor, tensor.detach().clone()) for tensor in tensors]
        if tensors:
            note(PATCH.id, "sync_module_states reaches the other replicas")
        broadcasts.send(fully_sharded_module, unsent, replicas)
        has_changed = not all(old.equal(new) for new, old in before)
        if before and any(from_every_rank(has_changed, replicas, state.compute_device)):
            announce(PATCH.id, "sync_module_states gives rank 0's buffers and weights to the other replicas too")
    return original(state, params, fully_sharded_module)


PATCH = Patch(
    id="hybrid-sync",
    fixes="sync_module_states reaches every replica under hybrid sharding",
    symptom="HYBRID_SHARD with RAM-efficient loading gives NaN or a worse loss than FULL_SHARD",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range(fixed="2.12.0")},
    targets=(
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),
        Wrap(FSDP1_INIT, "_init_param_handle_from_params", init_from_params),
    ),
    upstream="https://github.com/pytorch/pytorch/pull/178569",
    collective="with hybrid sync_module_states, one broadcast and one exchange of a flag for each unit with buffers",
)
