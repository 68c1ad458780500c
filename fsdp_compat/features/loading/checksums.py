"""Compares the ranks' tensors by a checksum of their shapes and of every bit, computed where they lie."""

import math
import zlib

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.ranks.votes import largest

_LARGEST_CHUNK = 1 << 20
_MIXER = 0x2545F4914F6CDD1D


def checksum(tensors: list[Tensor]) -> int:
    """Each element has an odd weight of its own, so that neither one changed element nor a swap goes unseen."""
    import torch

    of_shapes = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
    if not (tensors := [tensor.detach() for tensor in tensors if tensor.numel() and not tensor.is_meta]):
        return of_shapes
    size = min(sum(tensor.numel() for tensor in tensors) // 16 + 256, _LARGEST_CHUNK)
    weights = torch.arange(1, size + 1, device=tensors[0].device) * _MIXER
    weights = (weights ^ (weights >> 29)) * _MIXER | 1
    total = weights.new_zeros(())
    for tensor in tensors:
        integers = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        for chunk in tensor.contiguous().view(-1).view(integers).split(size):
            total = total * _MIXER + (chunk.to(weights.device) * weights[: len(chunk)]).sum()
    return (total.item() + of_shapes) % (1 << 62)


def replicas_differ(peers: Peers, number: int, tolerance: int = 0) -> bool:
    """Do the replicas of some shard differ in this number? This is a collective, with one answer for all peers."""
    highest, lowest = largest(peers._replace(groups=peers.groups[-1:]), [number, -number])
    differ = highest + lowest > tolerance
    return bool(largest(peers.within_replica(), [differ])[0]) if len(peers.groups) > 1 else differ


def differ_beyond_rounding(peers: Peers, tensors: list[Tensor]) -> bool:
    """Compare the sums of their magnitudes. Noise that a script adds and takes off again shows in the last bits."""
    import torch

    total = sum(float(torch.linalg.vector_norm(tensor, 1, dtype=torch.float64)) for tensor in tensors)
    return replicas_differ(peers, round(1e7 * math.log1p(total)) if math.isfinite(total) else 0, tolerance=2)
