"""Clips any mix of FSDP1 shards, FSDP2 shards and whole parameters by the norm that one process would find."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Device, Tensor
from fsdp_compat.fsdp.devices import serves_host
from fsdp_compat.fsdp.param_groups import flat_shards, has_shards, has_whole_gradient, shards_of
from fsdp_compat.fsdp.process_groups import fsdp1_peers
from fsdp_compat.fsdp.states import UnitState, groups_under, param_groups, stage_of, states_under
from fsdp_compat.fsdp.tensors import is_dtensor, norms_of, scale_all
from fsdp_compat.ranks.votes import maximize

Groups = tuple[Any, ...]  # the process groups over which a gradient is split; none for a whole one


def fsdp1_groups(roots: Iterable[UnitState]) -> dict[int, Groups]:
    """Find, by id, each parameter of these FSDP1 models whose gradient is now a shard."""
    found: dict[int, Groups] = {}
    for state in (state for root in roots for state in states_under(root)):
        for group in param_groups(state):
            if has_shards(group) and stage_of(group) != "SUMMON_FULL_PARAMS" and not has_whole_gradient(group):
                found.update(dict.fromkeys(map(id, flat_shards(group)), fsdp1_peers(state).groups[:1]))
    return found


def is_out_of_reach(param: Any) -> bool:
    """Is this an offloaded FSDP2 shard, whose ranks have no back end for the host?"""
    return is_dtensor(param) and param.is_cpu and not all(map(serves_host, _mesh_groups(param)))


def may_have_picked_none(roots: Iterable[UnitState]) -> bool:
    """Could an empty list be this rank's choice of the FSDP1 parameters that have a gradient?"""
    shards = [shard for root in roots for group in groups_under(root) for shard in shards_of(group)]
    held = [shard for shard in shards if shard.requires_grad and shard.numel()]
    has_gradients = not held or any(shard.grad is not None for shard in held)
    return has_gradients and any(shard.grad is None for shard in shards)


@torch.no_grad()
def clip(
    params: list[Any], fsdp1: dict[int, Groups], device: Device, max_norm: float, order: float, strict: bool = False
) -> Any:
    """Clip, and return the norm. That takes one all-reduce of a number for each process group."""
    # A caller who picks the parameters that have a gradient may be left with none on this rank.
    buckets: dict[Groups, list[Any]] = {} if params else {groups: [] for groups in fsdp1.values()}
    for param in params:
        bucket = buckets.setdefault(fsdp1.get(id(param)) or _mesh_groups(param), [])
        if param.grad is not None:
            bucket.append(_local(param))
    ordered = sorted(buckets, key=lambda groups: [dist.get_process_group_ranks(group) for group in groups])
    parts = torch.stack([_part(buckets[groups], groups, order, device) for groups in ordered])
    norm = parts.max() if order == math.inf else parts.sum() ** (1 / order)
    if len(buckets) > 1:
        _refuse_unequal(norm, params, ordered, max_norm)
    if strict and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite, and error_if_nonfinite is set")
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for alike in _by_kind(gradient for bucket in buckets.values() for gradient in bucket):
            scale_all(alike, factor.to(alike[0].device))
    return norm


def _refuse_unequal(norm: Any, params: list[Any], splits: list[Groups], max_norm: float) -> None:
    """A gradient that lies on fewer ranks than the others is counted once, so it must be the same wherever it lies."""
    mesh = max((param.device_mesh for param in params if is_dtensor(param)), key=lambda mesh: mesh.size(), default=None)
    groups = map(mesh.get_group, range(mesh.ndim)) if mesh is not None else max(splits, key=len)
    highest, lowest = maximize(torch.stack([norm, -norm]), groups).abs().tolist()
    # torch accepts such a list under FSDP1, and is right for as long as nothing is clipped.
    if highest - lowest > 1e-5 * highest and (mesh is not None or highest > max_norm):
        raise FsdpCompatError(
            "clip_grad_norm_ got sharded gradients beside others that differ from rank to rank, so the ranks would "
            "clip by different norms. If those parameters are replicas, average their gradients first. If they are "
            "each rank's own, as local experts are, all-reduce their squared norm and scale the gradients yourself."
        )


def _mesh_groups(param: Any) -> Groups:
    placements = enumerate(param.placements if is_dtensor(param) else ())
    return tuple(param.device_mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate())


def _local(param: Any) -> Any:
    if not is_dtensor(param.grad):
        return param.grad
    if param.grad.placements != param.placements:  # a partial sum, under tensor parallelism
        param.grad = param.grad.redistribute(placements=param.placements)
    return param.grad.to_local()


def _part(gradients: list[Tensor], groups: Groups, order: float, device: Device) -> Any:
    """Return the largest magnitude, or the sum of the powers, over all ranks."""
    norms = [torch.zeros(1, dtype=torch.float32, device=device)]
    for alike in _by_kind(gradients):
        if alike[0].dtype == torch.float32:
            each = norms_of(alike, order)
        else:  # a norm in half precision is coarse, and can overflow
            wide = torch.promote_types(alike[0].dtype, torch.float32)
            each = [torch.linalg.vector_norm(gradient, order, dtype=wide) for gradient in alike]
        norms.append(torch.stack(each).to(device, torch.float32))
    part = torch.cat(norms).max() if order == math.inf else torch.cat(norms).pow(order).sum()
    for group in groups:
        dist.all_reduce(part, op=dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, group=group)
    return part


def _by_kind(gradients: Iterable[Tensor]) -> Iterable[list[Any]]:
    kinds: dict[Any, list[Any]] = {}
    for gradient in gradients:
        if gradient.numel():
            kinds.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    return kinds.values()
