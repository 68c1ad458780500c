"""The ranks that train one unit together."""

import math
from typing import Any, NamedTuple

from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, groups_under, states_under
from fsdp_compat.fsdp.tensors import is_in_fake_mode


class Peers(NamedTuple):
    groups: tuple[Any, ...]  # the ranks that share the shards and, under hybrid sharding, the replicas
    device: Any

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def within_replica(self) -> "Peers":
        """Keep the ranks that gather together."""
        return self._replace(groups=self.groups[:1])

    def across_replicas(self) -> "Peers":
        """Keep the ranks that hold the same shards."""
        return self._replace(groups=self.groups[1:])

    def shard_ranks(self) -> tuple[int, ...]:
        import torch.distributed as dist

        return tuple(dist.get_process_group_ranks(self.groups[0]))

    def can_talk(self) -> bool:
        """A memory estimator cannot, since its fake process groups or fake tensors move no data."""
        import torch.distributed as dist

        return not is_in_fake_mode() and all(dist.get_backend(group) != "fake" for group in self.groups)

    def wait_for_device(self) -> None:
        """Block until all queued work, collectives included, has finished."""
        import torch

        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(self.device)


def common_peers(of_each_unit: list[Peers | None]) -> Peers | None:
    """There are none if the units are spread over different ranks, as under expert parallelism."""
    import torch.distributed as dist

    distinct = set(of_each_unit)
    spreads = {peers and repr([dist.get_process_group_ranks(group) for group in peers.groups]) for peers in distinct}
    return of_each_unit[0] if len(spreads) == 1 else None


def peers_of(root: UnitState) -> Peers | None:
    """Find the peers of a whole model."""
    if fsdp_version(root) == 2:
        return common_peers(list(map(fsdp2_peers, groups_under(root))))
    return common_peers([fsdp1_peers(state) for state in states_under(root) if state._handle])


def data_parallel_groups(root: UnitState) -> list[Any]:
    """Find the process groups of an FSDP2 model's outermost unit that has parameters."""
    import torch.distributed as dist

    for group in groups_under(root):
        found = (getattr(group.mesh_info, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
        return [process_group for process_group in found if process_group is not None]
    return [dist.group.WORLD]


def fsdp1_peers(state: UnitState) -> Peers:
    replicas = vars(state).get("_inter_node_pg")
    return Peers((state.process_group,) if replicas is None else (state.process_group, replicas), state.compute_device)


def fsdp2_peers(group: ParamGroup) -> Peers | None:
    """There are none for torch's `replicate`, which reuses FSDP2's machinery and shards nothing."""
    shards = getattr(group.mesh_info, "shard_process_group", None)
    replicas = getattr(group.mesh_info, "replicate_process_group", None)
    return None if shards is None else Peers((shards,) if replicas is None else (shards, replicas), group.device)
