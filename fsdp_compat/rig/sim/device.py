"""What `torch.cuda` is to a GPU. Importing this in a rank makes it `torch.sim`."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from fsdp_compat.rig.sim import build

COLLECTIVES = "simccl"
CAPACITY = 80 << 30

_native = ctypes.CDLL(str(build.library()))
_native.sim_random_state.restype = ctypes.POINTER(ctypes.c_uint8 * 16)
_random_state = torch.frombuffer(_native.sim_random_state().contents, dtype=torch.uint8)


def _counter(name: str) -> Callable[..., int]:
    read = getattr(_native, f"sim_{name}")
    read.restype = ctypes.c_int64
    return lambda device=None: read()


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


host_syncs = _counter("host_syncs")  # how often this rank has waited to read from the device
memory_allocated = memory_reserved = _counter("memory_allocated")
max_memory_allocated = _counter("max_memory_allocated")
reset_peak_memory_stats = _counter("reset_peak_memory_stats")
queued_kernels = _counter("queued_kernels")  # those of the default stream that the host has not waited for
current_device = _counter("current_device")

Stream, Event = torch.Stream, torch.Event
_initialized = True  # or activation checkpointing would not replay the device's random numbers
is_available = is_initialized = is_bf16_supported = _always(True)
empty_cache = _is_in_bad_fork = _always(None)
device_count = _always(int(os.environ["LOCAL_WORLD_SIZE"]))
get_amp_supported_dtype = _always([torch.float16, torch.bfloat16])


def current_stream(device: Any = None) -> Any:
    return _numbered(_native.sim_current_stream())


def default_stream(device: Any = None) -> Any:
    return _numbered(0)


def _numbered(number: int) -> Any:
    kind = int(torch._C._autograd.DeviceType.PrivateUse1)
    return Stream(stream_id=number, device_index=current_device(), device_type=kind)


@contextlib.contextmanager
def stream(chosen: Any) -> Iterator[None]:
    before = _native.sim_set_stream((chosen or current_stream()).stream_id)
    try:
        yield
    finally:
        _native.sim_set_stream(before)


def synchronize(device: Any = None) -> None:
    for number in range(_native.sim_stream_count()):
        _numbered(number).synchronize()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return CAPACITY - memory_allocated(), CAPACITY


def get_rng_state(device: Any = None) -> torch.Tensor:
    return _random_state.clone()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    _random_state.copy_(state)


def manual_seed_all(seed: int) -> None:
    set_rng_state(torch.Generator("sim").manual_seed(seed).get_state())


def set_device(card: Any) -> None:
    index = card if card is None or isinstance(card, int) else torch.device(card).index
    if index is not None and index >= 0:
        _native.sim_set_device(index)


@contextlib.contextmanager
def device(card: Any) -> Iterator[None]:
    before = current_device()
    set_device(card)
    try:
        yield
    finally:
        set_device(before)


@torch.library.impl("aten::histc", "PrivateUse1")
def _histc(values: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Mixtures of experts pass integers, which only CUDA's kernel takes."""
    return torch.histc(values.double(), bins, min, max, out=values.new_empty(0, dtype=torch.float64)).to(values.dtype)


@torch.library.impl("aten::silu_backward", "PrivateUse1")
def _silu_backward(gradient: Any, values: Any) -> Any:
    """One kernel, as on CUDA. For other back ends torch makes five temporaries."""
    return torch.ops.aten.silu_backward(gradient, values, grad_input=torch.empty_like(gradient))


# Older torch lists no kernel for this device, and the fallback would copy a result that has to be a view.
_copy_in = getattr(_fsdp_collectives, "all_gather_copy_in_cuda", None)
if _copy_in and not torch._C._dispatch_has_kernel_for_dispatch_key("fsdp::all_gather_copy_in", "PrivateUse1"):
    torch.library.impl("fsdp::all_gather_copy_in", "PrivateUse1", _copy_in)

torch.accelerator.synchronize = synchronize  # torch 2.7's skips a device that it has not initialised itself
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
dist.Backend.register_backend(COLLECTIVES, dist.ProcessGroupGloo, devices=["sim"])
for _name in ("empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated", "reset_peak_memory_stats"):
    if hasattr(torch.accelerator, _name):  # torch's own need a caching allocator
        setattr(torch.accelerator, _name, globals()[_name])
