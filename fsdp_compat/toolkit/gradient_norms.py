"""Clips any mix of FSDP1 shards, FSDP2 shards and whole parameters by the norm that one process would find."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.problems import warn_once
from fsdp_compat.toolkit.roll_call import has_peers, limits, meet

Groups = tuple[Any, ...]  # the process groups over which a gradient is split; none for a whole one


def fsdp1_groups(roots: Iterable[Any]) -> dict[int, Groups]:
    """By id, each parameter of these FSDP1 models whose gradient is now a shard."""
    found: dict[int, Groups] = {}
    for handle in (handle for root in roots for handle in root._all_handles):
        if handle.uses_sharded_strategy and handle._training_state.name != "SUMMON_FULL_PARAMS":
            params = (handle.flat_param, *(handle.flat_param._params or ()))
            found.update(dict.fromkeys(map(id, params), (handle.process_group,)))
    return found


@functools.cache
def every_rank_measures(group: Any) -> bool:
    """A script may ask for the norm on rank 0 alone, to log it. The first such call tells."""
    if not has_peers(group) or meet("clip_grad_norm_", lambda waited, _: waited < limits(group)[1] / 4, group):
        return True
    warn_once("only some ranks call clip_grad_norm_, so it returns the norm of this rank's shards. Call it on all.")
    return False


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def replicated(tensor: Any) -> Any:
    """A DTensor that holds the whole value on every rank. A collective, unless it does so already."""
    from torch.distributed._tensor import Replicate

    if all(placement.is_replicate() for placement in tensor.placements):
        return tensor
    return tensor.redistribute(placements=[Replicate()] * len(tensor.placements))


@torch.no_grad()
def clip(
    params: list[Any], fsdp1: dict[int, Groups], device: Any, max_norm: float, order: float, strict: bool = False
) -> Any:
    """Returns the norm. One all-reduce of a number for each process group."""
    # A caller who picks the parameters that have a gradient may be left with none on this rank.
    buckets: dict[Groups, list[Any]] = {} if params else {groups: [] for groups in fsdp1.values()}
    for param in params:
        bucket = buckets.setdefault(fsdp1.get(id(param)) or _mesh_groups(param), [])
        if param.grad is not None:
            bucket.append(_local(param))
    ordered = sorted(buckets, key=lambda groups: [dist.get_process_group_ranks(group) for group in groups])
    parts = torch.stack([_part(buckets[groups], groups, order, device) for groups in ordered])
    norm = parts.max() if order == math.inf else parts.sum() ** (1 / order)
    if strict and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite, and error_if_nonfinite is set")
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for alike in _by_kind(gradient for bucket in buckets.values() for gradient in bucket):
            torch._foreach_mul_(alike, factor.to(alike[0].device))
    return norm


def _mesh_groups(param: Any) -> Groups:
    placements = enumerate(param.placements if is_dtensor(param) else ())
    return tuple(param.device_mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate())


def _local(param: Any) -> Any:
    if not is_dtensor(param.grad):
        return param.grad
    if param.grad.placements != param.placements:  # a partial sum, under tensor parallelism
        param.grad = param.grad.redistribute(placements=param.placements)
    return param.grad.to_local()


def _part(gradients: list[Any], groups: Groups, order: float, device: Any) -> Any:
    """The largest magnitude, or the sum of the powers, over all ranks."""
    norms = [torch.zeros(1, dtype=torch.float32, device=device)]
    for alike in _by_kind(gradients):
        if alike[0].dtype == torch.float32:
            each = torch._foreach_norm(alike, order)
        else:  # a norm in half precision is coarse, and can overflow
            wide = torch.promote_types(alike[0].dtype, torch.float32)
            each = [torch.linalg.vector_norm(gradient, order, dtype=wide) for gradient in alike]
        norms.append(torch.stack(each).to(device, torch.float32))
    part = torch.cat(norms).max() if order == math.inf else torch.cat(norms).pow(order).sum()
    for group in groups:
        dist.all_reduce(part, op=dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, group=group)
    return part


def _by_kind(gradients: Iterable[Any]) -> Iterable[list[Any]]:
    kinds: dict[Any, list[Any]] = {}
    for gradient in gradients:
        if gradient.numel():
            kinds.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    return kinds.values()
