"""Adds CPU offload, fp16 with a gradient scaler, or ranks that start without weights, to a job that did not ask."""

import functools
import os
from typing import Any

import torch
from torch.distributed import fsdp as torch_fsdp

from fsdp_compat import rig
from fsdp_compat.fsdp import units

FP16_SCALE = 256.0  # low enough that no step of these toys overflows


def takes(variant: str) -> bool:
    """Is this the job's variant? Asking says that the job has a place for it."""
    if not rig.launch or rig.launch.variant != variant:
        return False
    rig.launch.is_varied = True
    return True


def tolerance(usual: float) -> float:
    """The one process that a job is compared with computes in fp32."""
    return max(usual, 5e-3) if rig.launch and rig.launch.variant == "fp16" and rig.launch.is_varied else usual


def scaler(is_fsdp1: bool) -> Any:
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return (ShardedGradScaler if is_fsdp1 else torch.amp.GradScaler)(device=rig.device().type, init_scale=FP16_SCALE)


def shard_options(fsdp: int, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    if takes("offload"):
        if fsdp == 1:
            return {"cpu_offload": torch_fsdp.CPUOffload(offload_params=True)} | options
        return {"offload_policy": torch_fsdp.CPUOffloadPolicy()} | options
    if fsdp == 1 and "param_init_fn" not in options and takes("meta"):
        _drop_weights(model, "meta")
        return {"sync_module_states": True, "param_init_fn": _allocate} | options
    return options


def launch_settings() -> dict[str, object]:
    """For `accelerate launch`."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ and takes("fp16"):
        os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
        _start_scalers_low()
    if takes("meta"):
        _drop_weights_in_prepare()
        return {"cpu_ram_efficient_loading": True}
    return {"offload_params": True} if takes("offload") else {}


def _allocate(module: torch.nn.Module) -> None:
    module.to_empty(device=rig.device(), recurse=False)


def _drop_weights(model: Any, device: str) -> None:
    if rig.rank() and isinstance(model, torch.nn.Module) and not units.is_sharded(model):
        for parameter in model.parameters():
            empty = torch.full_like(parameter, torch.nan, device=device)
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(empty, parameter.requires_grad))


@functools.cache
def _drop_weights_in_prepare() -> None:
    from accelerate import Accelerator

    prepare = Accelerator.prepare

    def prepare_without_weights(self: Any, *given: Any, **options: Any) -> Any:
        # An optimizer cannot follow parameters from the meta device, so transformers leaves junk on the host instead.
        has_optimizer = any(isinstance(one, torch.optim.Optimizer) for one in given)
        for one in given:
            _drop_weights(one, "cpu" if has_optimizer else "meta")
        return prepare(self, *given, **options)

    Accelerator.prepare = prepare_without_weights


def _start_scalers_low() -> None:
    from accelerate import Accelerator
    from accelerate.utils import GradScalerKwargs

    init = Accelerator.__init__

    def init_with_scale(self: Any, *args: Any, kwargs_handlers: Any = None, **kwargs: Any) -> None:
        init(self, *args, kwargs_handlers=[*(kwargs_handlers or ()), GradScalerKwargs(FP16_SCALE)], **kwargs)

    Accelerator.__init__ = init_with_scale
