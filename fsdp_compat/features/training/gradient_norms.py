"""Clips any mix of FSDP1 shards, FSDP2 shards and whole parameters by the norm that one process would find."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Device, Tensor
from fsdp_compat.fsdp.devices import serves_host
from fsdp_compat.fsdp.param_groups import (
    flat_shards,
    has_shards,
    has_whole_gradient,
    keeps_original_parameters,
    shards_of,
)
from fsdp_compat.fsdp.process_groups import fsdp1_peers
from fsdp_compat.fsdp.states import UnitState, groups_under, param_groups, stage_of, states_under
from fsdp_compat.fsdp.tensors import is_compiling, is_dtensor, norms_of, scale_all
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks
from fsdp_compat.ranks.votes import maximize

Groups = tuple[Any, ...]  # the process groups over which a gradient is split; none for a whole one
_have_met: "weakref.WeakSet[Any]" = weakref.WeakSet()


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
    """Could an empty list be this rank's choice of the FSDP1 parameters that have a gradient?

    A rank that has all the gradients says so too, since the others cannot know that it has.
    """
    groups = [group for root in roots for group in groups_under(root) if keeps_original_parameters(group)]
    held = [shard for group in groups for shard in shards_of(group) if shard.requires_grad and shard.numel()]
    return bool(groups) and (not held or any(shard.grad is not None for shard in held))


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
    if fsdp1 and not is_compiling():
        _meet_for_first_clip([group for groups in ordered for group in groups])
    parts = torch.stack([_part(buckets[groups], groups, order, device) for groups in ordered])
    norm = parts.max() if order == math.inf else parts.sum() ** (1 / order)
    if len(buckets) > 1:
        mesh_groups = widest_mesh(params)
        # torch accepts such a list under FSDP1, and is right for as long as nothing is clipped.
        compare_norms(norm, mesh_groups or max(ordered, key=len), harmless_up_to=0 if mesh_groups else max_norm)
    if strict and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite, and error_if_nonfinite is set")
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for alike in _by_kind(gradient for bucket in buckets.values() for gradient in bucket):
            scale_all(alike, factor.to(alike[0].device))
    return norm


def widest_mesh(params: list[Any]) -> Groups:
    """Return the process groups of the largest mesh that some of these parameters lie on."""
    mesh = max((param.device_mesh for param in params if is_dtensor(param)), key=lambda mesh: mesh.size(), default=None)
    return () if mesh is None else tuple(map(mesh.get_group, range(mesh.ndim)))


def compare_norms(norm: Any, groups: Groups, harmless_up_to: float) -> bool:
    """Return whether all ranks have this norm, and raise if they would clip by different ones.

    A gradient that lies on fewer ranks than the others is counted once, so it must be the same wherever it lies.
    """
    highest, lowest = maximize(torch.stack([norm, -norm]), groups).abs().tolist()
    differ = highest - lowest > 1e-5 * highest
    if differ and highest > harmless_up_to:
        raise FsdpCompatError(
            "clip_grad_norm_ got sharded gradients beside others that differ from rank to rank, so the ranks would "
            "clip by different norms. If those parameters are replicas, average their gradients first. If they are "
            "each rank's own, as local experts are, all-reduce their squared norm and scale the gradients yourself. "
            "To clip as the libraries do, set FSDP_COMPAT_DISABLE=clip-grad-norm."
        )
    return not differ


def _meet_for_first_clip(groups: list[Any]) -> None:
    """A script may leave out the call on a rank that holds no gradient. An all-reduce would then hang."""
    for group in groups:
        if group not in _have_met:
            way_out = "Call it also where the list is empty, or set FSDP_COMPAT_DISABLE=clip-grad-norm."
            wait_for_all_ranks("clip_grad_norm_", way_out, group)
            _have_met.add(group)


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
