"""The ranks that hold the same shards of a unit, and those shards as plain tensors."""

from typing import Any

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.passes.flat_usage import spans_in_shard
from fsdp_compat.fsdp.process_groups import Peers, fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version
from fsdp_compat.fsdp.tensors import local_part


def replicated_over(state: UnitState, group: ParamGroup) -> Peers | None:
    """The unit's peers, if their last group is one of replicas."""
    peers = fsdp2_peers(group) if fsdp_version(state) == 2 else fsdp1_peers(state)
    if peers and fsdp_version(state) == 1 and not group.uses_sharded_strategy:
        peers = peers.within_replica()
    elif not peers or len(peers.groups) == 1:
        return None
    return peers if peers.groups[-1].size() > 1 and peers.can_talk() else None


def has_own_reduction(state: UnitState) -> bool:
    """Has the user put a hook in the place of FSDP1's all-reduce?"""
    return state._comm_hook is not None


def averages_replicas(group: ParamGroup) -> bool:
    """Under FSDP2, in the unit's next reduction."""
    return group.all_reduce_grads


def fresh_shards(state: UnitState, group: ParamGroup) -> list[Any]:
    """Before the first use. FSDP2 has yet to learn of the parameters that a loader has put in the place of its own."""
    if fsdp_version(state) == 1:
        return _plain([group.flat_param.data])
    infos = (param._module_info for param in group.fsdp_params)
    return _plain([local_part(getattr(info.module, info.param_name)) for info in infos])


def trained_shards(group: ParamGroup) -> list[Any]:
    """After the first use, whether the unit is gathered or not."""
    if (flat_param := vars(group).get("flat_param")) is None:
        shards = (param.sharded_param for param in group.fsdp_params)
        return _plain([local_part(shard) for shard in shards if shard.requires_grad])
    params = flat_param._params or [flat_param] * flat_param._num_params
    positions = {position for position, param in enumerate(params) if param.requires_grad}
    return _plain([flat_param._local_shard[span] for span in spans_in_shard(group, positions)])


def stepped_values(group: ParamGroup) -> list[Any]:
    """After a backward pass: the shards, with zeros where the gradient has them."""
    pairs = [(local_part(shard), local_part(shard.grad)) for shard in shards_of(group) if shard.grad is not None]
    return [
        value.where(grad != 0, 0) for shard, grad in pairs if grad.shape == shard.shape for value in _plain([shard])
    ]


def reduce_over_replicas(state: UnitState) -> bool:
    """For an FSDP1 unit without shards that is being made. Returns whether it has replicas."""
    replicas = vars(state).get("_inter_node_pg")
    if replicas is None or replicas.size() == 1:
        return False
    state.process_group, state.rank, state.world_size = replicas, replicas.rank(), replicas.size()
    del state._inter_node_pg
    return True


def divide_reductions(state: UnitState, divisor: int) -> None:
    state._gradient_postdivide_factor *= divisor


def _plain(tensors: list[Tensor]) -> list[Any]:
    """Without subclasses, such as quantized or fake tensors, whose bytes are not their values."""
    import torch

    return [tensor.data for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
