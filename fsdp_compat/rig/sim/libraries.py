"""The libraries know accelerators by name. This has them take the simulated one for a GPU, and lifts no FSDP check."""

import contextlib
import functools
import os
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator, state
from accelerate.utils import DistributedType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from transformers import training_args

from fsdp_compat.rig import cpu_ranks
from fsdp_compat.rig.sim import device


def enable(card: torch.device) -> None:
    device.set_device(card)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(card)
    state.PartialState._prepare_backend = _choose_backend
    training_args.is_torch_bf16_gpu_available = device.is_bf16_supported
    with contextlib.suppress(ImportError):
        from transformers.integrations import hub_kernels

        hub_kernels.get_device_type = lambda device: "cpu"
    safe_open = safetensors.torch.safe_open  # it reads only to devices that it knows
    safetensors.torch.safe_open = lambda *args, device="cpu", **kwargs: safe_open(*args, device="cpu", **kwargs)
    cpu_ranks.give_plugin_an_init_device(card)
    _allow_fp16()


def _choose_backend(*args: Any, **kwargs: Any) -> tuple[str | None, Any]:
    if "LOCAL_RANK" not in os.environ:
        return None, DistributedType.NO
    return device.COLLECTIVES, DistributedType.MULTI_GPU


def _allow_fp16() -> None:
    code = Accelerator.__init__.__code__
    listed = [(*value, "sim") if isinstance(value, tuple) and "sdaa" in value else value for value in code.co_consts]
    Accelerator.__init__.__code__ = code.replace(co_consts=tuple(listed))
    ShardedGradScaler.__init__ = functools.partialmethod(ShardedGradScaler.__init__, device="sim")
