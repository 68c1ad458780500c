"""How ranks vote on the device, in an all-reduce that every one of them must join.

A rank that reads the result waits for the collectives that are queued ahead of it. So a settled step meets in the
store instead, where it can. Imports no torch at the top.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from fsdp_compat.engine.library_types import Device
from fsdp_compat.fsdp.process_groups import Peers

_side_streams: dict[Any, Any] = {}


def maximize(ballot: Any, groups: Iterable[Any]) -> Any:
    """Replace each element of the tensor with the largest of all ranks, on the current stream, and return it."""
    import torch.distributed as dist

    for group in groups:
        dist.all_reduce(ballot, op=dist.ReduceOp.MAX, group=group)
    return ballot


def largest(peers: Peers, values: list[int]) -> list[int]:
    """Find the largest value at each position, over all peers."""
    import torch

    with _side_stream(peers.device), torch.inference_mode(False):
        return maximize(torch.tensor(values, dtype=torch.int64, device=peers.device), peers.groups).tolist()


def holds_everywhere(peers: Peers, fact: bool) -> bool:
    """Only the ranks on which the fact holds wait for the result."""
    import torch

    with torch.inference_mode(False):
        fails_somewhere = maximize(torch.full((1,), int(not fact), device=peers.device), peers.groups)
    return fact and not fails_somewhere


def _side_stream(device: Device) -> contextlib.AbstractContextManager[Any]:
    """On a stream of its own, reading a result does not wait for the computation that is queued."""
    import torch

    if device.type == "cpu":
        return contextlib.nullcontext()
    backend = getattr(torch, device.type)
    if device not in _side_streams:
        _side_streams[device] = backend.Stream(device)
    return backend.stream(_side_streams[device])
