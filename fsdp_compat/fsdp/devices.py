"""The device that this rank computes on. FSDP1 takes a `device_id`, so it need not be torch's current device."""

import contextlib
import os
from typing import Any

from fsdp_compat.engine.library_types import Device
from fsdp_compat.fsdp.states import UnitState, device_of

_last_used: Any = None


def record_device(state: UnitState) -> None:
    global _last_used
    _last_used = device_of(state)


def made_current(device: Any = None) -> contextlib.AbstractContextManager[Any]:
    """NCCL sends objects from the current device. By default it becomes that of the last unit that was made."""
    import torch

    device = device or _last_used
    if device is None or device.index is None or device.type == "cpu":
        return contextlib.nullcontext()
    return getattr(torch, device.type).device(device)


def free_bytes(device: Device) -> float:
    """What this rank can still allocate there. Nothing, on a device that does not tell."""
    import psutil
    import torch

    if device.type == "cpu":
        return psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    backend = getattr(torch, device.type)
    if not hasattr(backend, "mem_get_info"):
        return 0
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def serves_host(group: Any) -> bool:
    """Has the process group a back end for CPU tensors? A plain NCCL group has none."""
    return any(device.type == "cpu" for device in group._device_types)


def device_for(group: Any) -> Any:
    """Where to put a few numbers that the process group is to reduce."""
    return "cpu" if serves_host(group) else _last_used or group._device_types[0]
