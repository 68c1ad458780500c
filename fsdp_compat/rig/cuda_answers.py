"""What `torch.cuda` and `torch.accelerator` say on CPU ranks: to training code, that there is a GPU for each rank."""

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.callers import is_called_by_script

CAPACITY = 80 << 30
_CARD = SimpleNamespace(name="CPU", total_memory=CAPACITY, major=8, minor=0, multi_processor_count=108, uuid="CPU")
_WITHOUT_RESULT = """init set_device set_device_index set_device_idx synchronize empty_cache ipc_collect set_stream
    set_rng_state set_rng_state_all reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached
    reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode _record_memory_history
    _dump_snapshot _set_allocator_settings range_push range_pop range_start range_end mark start stop"""
_COUNTS = """memory_allocated memory_reserved memory_cached max_memory_allocated max_memory_reserved max_memory_cached
    utilization memory_usage device_memory_used temperature power_draw clock_rate"""


class CudaEvent:
    """On CPU all work is done by the time that it is recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "CudaEvent") -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class Stream(contextlib.nullcontext["Stream"]):
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)
        self.device = torch.device("cpu")

    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        (event := event or CudaEvent()).record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: Any = None) -> None:
        pass

    wait_stream = wait_event = synchronize


def enable() -> None:
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_WITHOUT_RESULT.split(), lambda: None),
        **dict.fromkeys(_COUNTS.split(), int),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda: True),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), _own_card),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), Stream),
        **dict.fromkeys(("memory_summary", "list_gpu_processes"), str),
        **dict.fromkeys(("get_rng_state_all", "memory_snapshot"), list),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda: (CAPACITY, CAPACITY)),
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
        "current_accelerator": lambda: torch.device("cuda"),
        "get_device_properties": lambda: _CARD,
        "get_device_name": lambda: _CARD.name,
        "get_device_capability": lambda: (_CARD.major, _CARD.minor),
        "memory_stats": lambda: collections.defaultdict(int),
        "_snapshot": dict,
        "is_current_stream_capturing": bool,
        "get_rng_state": torch.get_rng_state,
    }
    modules = (torch.cuda, torch.cuda.memory, torch.cuda.nvtx, torch.cuda.profiler, getattr(torch, "accelerator", None))
    for module in filter(None, modules):
        for name in answers.keys() & vars(module).keys():
            intercept(module, name, functools.partial(_answer, answers[name]), with_aliases=False)
    intercept(torch.cuda.nvtx, "range", lambda *args, **kwargs: contextlib.ExitStack())
    intercept(torch.cuda.nccl, "version", functools.partial(_answer, lambda: (2, 27, 0)))
    intercept(dist, "is_nccl_available", functools.partial(_answer, lambda: True), with_aliases=False)
    intercept(torch.cuda.device, "__init__", lambda original, context, device: original(context, -1))  # no switch
    torch.cuda.Event, torch.cuda.Stream = CudaEvent, Stream
    for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Bool", "Byte"):
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def _own_card() -> int:
    return int(os.environ.get("LOCAL_RANK") or (dist.get_rank() if dist.is_initialized() else 0))


def _answer(answer: Callable[[], Any], original: Original, *args: Any, **kwargs: Any) -> Any:
    return answer() if is_called_by_script() else original(*args, **kwargs)
