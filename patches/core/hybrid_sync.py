"""Under hybrid sharding, `sync_module_states=True` does not reach the other replicas in full.

torch 2.1 broadcasts only within each replica. Later releases add a broadcast across replicas, but it skips the buffers,
which the first broadcast has marked as done. Ranks that started on meta then train with uninitialized rotary
frequencies. The patch sends what was left out. Delete it when torch 2.11 is no longer supported.
"""

from typing import Any

from fsdp_compat import versions
from fsdp_compat.problems import announce, is_announced
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.ranks import from_every_rank

INIT_UTILS = "torch.distributed.fsdp._init_utils"
OWED, SENT = "_fsdp_compat_owes_replicas", "_fsdp_compat_sent_to_replicas"


def init_from_module(
    original: Original, state: Any, module: Any, device_id: Any, param_init_fn: Any, sync_module_states: bool
) -> Any:
    if sync_module_states and "HYBRID" in state.sharding_strategy.name:
        setattr(state, OWED, True)
    return original(state, module, device_id, param_init_fn, sync_module_states)


def init_from_params(original: Original, state: Any, params: list[Any], module: Any) -> Any:
    """Runs after torch's own broadcasts, while the parameters are still whole."""
    if vars(state).pop(OWED, False):
        from torch.distributed.fsdp._init_utils import FSDP_SYNCED, _sync_module_params_and_buffers

        for buffer in module.buffers():
            setattr(buffer, FSDP_SYNCED, hasattr(buffer, SENT))
            setattr(buffer, SENT, True)
        unsent = params if versions.matches(torch=Range(fixed="2.2.0")) else []
        tensors = [*unsent, *(buffer for buffer in module.buffers() if not getattr(buffer, FSDP_SYNCED))]
        before = [] if is_announced(PATCH.id) else [(tensor, tensor.detach().clone()) for tensor in tensors]
        _sync_module_params_and_buffers(module, unsent, state._inter_node_pg)
        if before and any(from_every_rank(not all(old.equal(new) for new, old in before), state._inter_node_pg)):
            announce(PATCH.id, "sync_module_states gives rank 0's buffers and weights to the other replicas too")
    return original(state, params, module)


PATCH = Patch(
    id="hybrid-sync",
    fixes="sync_module_states reaches every replica under hybrid sharding",
    symptom="HYBRID_SHARD with RAM-efficient loading gives NaN or a worse loss than FULL_SHARD",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range(fixed="2.12.0")},
    targets=(
        Wrap(INIT_UTILS, "_init_param_handle_from_module", init_from_module),
        Wrap(INIT_UTILS, "_init_param_handle_from_params", init_from_params),
    ),
    upstream="https://github.com/pytorch/pytorch/pull/178569",
    collective="with hybrid sync_module_states, one broadcast and one exchange of a flag for each unit with buffers",
)
