"""Lists this rank's shards straight from FSDP's states, with no collective and no wait for the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.process_groups import Peers, fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import is_fsdp1, units


class LocalShard(NamedTuple):
    parameter: Any  # what an optimizer holds
    whole_shapes: list[tuple[int, ...]]  # of the weights in it: a flat parameter has several
    is_partial: bool  # false while it is gathered, and for a vector that lies on this rank alone
    has_gradient: bool  # true too for an empty slice whose unit has one
    is_outermost: bool = False  # it lies in FSDP1's outermost unit


def shards_by_peers(model: Module) -> dict[Peers, list[LocalShard]]:
    """List them for each set of ranks that shares some. What is not split over several ranks is left out."""
    found: dict[Peers, list[LocalShard]] = {}
    for state in dict.fromkeys(map(state_of, units(model))):
        for group in param_groups(state):
            if is_fsdp1(state):
                peers = fsdp1_peers(state) if group.uses_sharded_strategy else None
                shards = shards_of_flat(group.flat_param, is_outermost=state is model)
            else:
                peers, shards = fsdp2_peers(group), _of_fsdp2(group)
            if peers and peers.within_replica().size > 1:
                found.setdefault(peers, []).extend(shards)
    return {peers: shards for peers, shards in found.items() if _still_exist(peers)}


def _still_exist(peers: Peers) -> bool:
    """A model may outlive its process group."""
    try:
        peers.shard_ranks()
    except (KeyError, ValueError):
        return False
    return True


def shards_of_flat(flat: Any, is_outermost: bool = False) -> Iterator[LocalShard]:
    shapes = list(map(tuple, flat._shapes))
    has_gradient = flat.grad is not None
    if flat._params is None:
        yield LocalShard(flat, shapes, flat.shape == flat._sharded_size, has_gradient, is_outermost)
        return
    for parameter, shape in zip(flat._params, shapes, strict=True):
        yield LocalShard(parameter, [shape], parameter.shape != shape, has_gradient, is_outermost)


def _of_fsdp2(group: Any) -> Iterator[LocalShard]:
    for parameter in (param.sharded_param for param in group.fsdp_params):
        is_partial = local_part(parameter).shape != parameter.shape
        yield LocalShard(parameter, [tuple(parameter.shape)], is_partial, parameter.grad is not None)
