"""Lets the unsharded run's modules and tensors pass for FSDP2's with training code. The libraries see what they are."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.targets import LOCAL_PART
from fsdp_compat.rig.callers import is_called_by_script

passes_for: "weakref.WeakKeyDictionary[Any, type]" = weakref.WeakKeyDictionary()


def is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(value, kinds):
        return True
    return isinstance(value, torch.nn.Module) and value in passes_for and issubclass(passes_for[value], kinds)


def pass_tensors_off() -> None:
    """Every tensor answers as a DTensor that each rank holds whole."""
    from torch.distributed import tensor as dtensors

    whole = (dtensors.Replicate(),)
    mesh: list[Any] = []

    def shared_mesh(tensor: Any) -> Any:
        mesh[:] = mesh or [dtensors.DeviceMesh.from_group(dist.group.WORLD, rig.device().type)]
        return mesh[0]

    def distribute(original: Original, tensor: Any, device_mesh: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not mesh or device_mesh is not mesh[0]:
            return original(tensor, device_mesh, *args, **kwargs)
        dist.broadcast(tensor := tensor.detach().to(rig.device(), copy=True).contiguous(), 0)
        return tensor

    def from_local(original: Original, local_tensor: Any, device_mesh: Any = None, *args: Any, **kwargs: Any) -> Any:
        return local_tensor if mesh and device_mesh is mesh[0] else original(local_tensor, device_mesh, *args, **kwargs)

    def itself(tensor: Any) -> Any:
        return lambda *args, **kwargs: tensor

    answers: dict[str, Callable[[Any], Any]] = dict.fromkeys(("full_tensor", "to_local", "redistribute"), itself)
    answers |= {"placements": lambda _: whole, "device_mesh": shared_mesh, LOCAL_PART: lambda tensor: tensor}

    def missing(tensor: Any, name: str) -> Any:
        if name not in answers or not is_called_by_script():
            raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")
        return answers[name](tensor)

    torch.Tensor.__getattr__ = missing
    intercept(dtensors, "distribute_tensor", distribute)
    intercept(dtensors.DTensor, "from_local", from_local)
