"""Compares the shards of replicas by a checksum of every bit, computed where they lie."""

from typing import Any

from fsdp_compat.fsdp.peers import Peers

_LARGEST_CHUNK = 1 << 20
_MIXER = 0x2545F4914F6CDD1D


def checksum(tensors: list[Any]) -> int:
    """Each element has an odd weight of its own, so that neither one changed element nor a swap goes unseen."""
    import torch

    if not (tensors := [tensor for tensor in tensors if tensor.numel() and not tensor.is_meta]):
        return 0
    size = min(sum(tensor.numel() for tensor in tensors) // 16 + 256, _LARGEST_CHUNK)
    weights = torch.arange(1, size + 1, device=tensors[0].device) * _MIXER
    weights = (weights ^ (weights >> 29)) * _MIXER | 1
    total = weights.new_zeros(())
    for tensor in tensors:
        integers = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        for chunk in tensor.contiguous().view(-1).view(integers).split(size):
            total = total * _MIXER + (chunk.to(weights.device) * weights[: len(chunk)]).sum()
    return total.item() % (1 << 62)


def replicas_differ(peers: Peers, *checksums: int) -> bool:
    """Do the replicas of some shard differ in each of these? A collective, with one answer for all peers."""
    replicas = peers._replace(groups=peers.groups[-1:])
    extremes = replicas.largest([sign * one for one in checksums for sign in (1, -1)])
    differ = all(highest != -lowest for highest, lowest in zip(extremes[::2], extremes[1::2], strict=True))
    return bool(peers.within_replica().largest([differ])[0]) if len(peers.groups) > 1 else differ
