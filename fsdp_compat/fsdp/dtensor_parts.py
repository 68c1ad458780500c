"""Where a DTensor's part lies, and which random numbers it gets. Imports no torch at the top."""

from typing import Any

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import local_part


def random_position(tracker: Any, spec: Any) -> bytes:
    """Tell this draw from all others but its replicas'. Call it where DTensor has set the device's generator."""
    places = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
    shard = [place for place, placement in places if not placement.is_replicate()]
    return repr((tracker._device_handle.get_rng_state().tolist(), shard)).encode()


def is_a_gathered_view(view: Tensor, tensor: Tensor) -> bool:
    """Does autograd take it for a view of the DTensor, although DTensor has had to copy the values?"""
    import torch

    return view._is_view() and not torch._C._is_alias_of(local_part(view), local_part(tensor))


def as_dtensor(whole: Tensor, mesh: Any) -> Any:
    """Every rank has the same values, so nothing is sent."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)


def own_part(tensor: Tensor, whole: Tensor) -> Any:
    """Cut from the whole values what this rank holds of the DTensor. Nothing is sent."""
    own = as_dtensor(whole, tensor.device_mesh).redistribute(placements=tensor.placements)
    return local_part(own).view(local_part(tensor).shape).to(local_part(tensor).device)
