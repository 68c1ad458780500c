"""Has torch, accelerate and transformers take the hollow card for this rank's GPU."""

import math
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType
from torch.utils._device import _device_constructors

from fsdp_compat.engine import versions
from fsdp_compat.engine.overriding import change_arguments, intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig import cpu_ranks
from fsdp_compat.rig.sim.hollow import collectives, kernels, operations, tensors
from fsdp_compat.rig.sim.hollow.tensors import CARD


class _CardType(str):
    """A mesh names only its devices' type, and code moves tensors to that name. It must not mean the host."""


def enable() -> None:
    """Call it once, in a process that does nothing else afterwards."""
    cpu_ranks.enable()
    collectives.join()
    kernels.enable()
    tensors.follow_storages()
    intercept(PartialState, "__init__", _start_on_card)
    intercept(torch.Tensor, "tolist", _tolist)
    _device_constructors()  # `with torch.device(...)` must remember torch's own functions, and not their wrappers
    for name in ("tensor", "as_tensor"):
        intercept(torch, name, _constant, with_aliases=False)
    torch.cpu.current_device = lambda: str(CARD)  # where FSDP1 computes
    torch.cpu.Stream.synchronize = lambda stream: None
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    if versions.matches(torch=versions.Range("2.6")):
        _put_meshes_on_card()
        _cut_only_the_first_shard()
    operations.Operations().__enter__()


def _start_on_card(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
    original(state, *args, **kwargs)
    if state.distributed_type in (DistributedType.MULTI_CPU, DistributedType.NO):
        state.distributed_type, state.device = DistributedType.MULTI_GPU, CARD


def _constant(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch places these by itself, and drops the index."""
    if kwargs.get("device") is None or torch.device(kwargs["device"]) != CARD:
        return original(*args, **kwargs)
    tensor = original(*args, **kwargs | {"device": None})
    return tensor.detach().to(CARD).requires_grad_() if kwargs.get("requires_grad") else tensor.to(CARD)


def _tolist(original: Original, tensor: Any) -> Any:
    if type(tensor) is torch.Tensor and not tensors.has_values(tensor):
        tensor = torch.full(tensor.shape, operations.unknown_number(tensor.dtype))
    return original(tensor)


def _put_meshes_on_card() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    def to(original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return original(tensor, *(CARD if isinstance(value, _CardType) else value for value in args), **kwargs)

    change_arguments(torch.distributed.device_mesh.DeviceMesh, "__init__", device_type=_CardType)
    intercept(torch.Tensor, "to", to)
    intercept(_fsdp_init, "_get_device_from_mesh", lambda *args, **kwargs: CARD)


def _cut_only_the_first_shard() -> None:
    """FSDP2 makes a view of each parameter for every rank, and reads only its own and rank 0's. This is rank 0."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    def chunks(original: Original, tensor: Any, num_chunks: int, dim: int) -> list[Any]:
        return [tensor.narrow(dim, 0, math.ceil(tensor.shape[dim] / num_chunks))]

    intercept(_fsdp_param, "_chunk_with_empty", chunks, with_aliases=False)
