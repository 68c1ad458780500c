"""How FSDP1's `sync_module_states` sends rank 0's tensors. Imports no torch at the top."""

from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp.states import UnitState

_SENT = "_fsdp_synced"


def sync_groups(state: UnitState) -> list[Any]:
    """Return the group of the replicas, under hybrid sharding, and that of the shards."""
    return [group for group in map(vars(state).get, ("_inter_node_pg", "process_group")) if group]


def is_ignored(state: UnitState, tensor: Tensor) -> bool:
    """Such a parameter is not sent, and each rank may have its own."""
    return tensor in state._ignored_params


def is_sent(buffer: Tensor) -> bool:
    return getattr(buffer, _SENT, False)


def mark_sent(buffer: Tensor, sent: bool) -> None:
    setattr(buffer, _SENT, sent)


def reaches_replicas() -> bool:
    """Does torch send the parameters to the other replicas too?"""
    return not versions.matches(torch=Range(fixed="2.2.0"))


def send(module: Module, params: list[Any], group: Any) -> None:
    """Send the parameters, and the module's buffers that are not marked as sent. This is a collective."""
    from torch.distributed.fsdp._init_utils import _sync_module_params_and_buffers

    _sync_module_params_and_buffers(module, params, group)
