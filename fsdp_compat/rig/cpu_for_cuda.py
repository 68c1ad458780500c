"""Lets a script for GPUs run on CPU ranks. It is told that there is CUDA, and the libraries are not."""

import contextlib
import functools
import os
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import Accelerator
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils._device import DeviceContext

from fsdp_compat.engine.overriding import change_arguments, intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig import cpu_ranks, cuda_answers

CPU = cpu_ranks.CPU
_NO_FLASH = "the default attention for flash attention"

stood_in: dict[str, None] = {}  # what has taken the place of what, so far


@functools.cache
def enable() -> None:
    cpu_ranks.enable()
    cuda_answers.enable()
    _move_tensors_to_cpu()
    _move_settings_to_cpu()
    intercept(tf.TrainingArguments, "__post_init__", _training_arguments)
    intercept(tf.PreTrainedModel, "from_pretrained", _from_pretrained)
    intercept(tf.PreTrainedModel, "__init__", _make_model)
    change_arguments(Accelerator, "__init__", mixed_precision=precision)
    if name := os.environ.get("ACCELERATE_MIXED_PRECISION"):
        os.environ["ACCELERATE_MIXED_PRECISION"] = precision(name)


def collectives(backend: Any) -> str:
    if "nccl" in str(backend):
        stood_in["gloo for NCCL"] = None
    return "gloo"


def precision(name: Any) -> Any:
    """On CPU accelerate scales no loss, so fp16 gradients would vanish."""
    if name != "fp16":
        return name
    stood_in["bf16 for fp16"] = None
    return "bf16"


def _on_cpu(device: Any) -> Any:
    if type(device) is not int and not (isinstance(device, (str, torch.device)) and str(device).startswith("cuda")):
        return device
    stood_in["CPU for CUDA"] = None
    return CPU if isinstance(device, torch.device) else "cpu"


def _without_offload(offload: Any) -> None:
    """FSDP1 counts on a move to the host to make a copy."""
    if offload and offload.offload_params:
        stood_in["no offload for FSDP1's CPU offload"] = None


def _is_fused_on_gpus(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    """The fused dropout keeps a mask of booleans. The other keeps floats, whose dtype a recomputation may not match."""
    return training and 0 < p < 1 and not inplace and type(input) is torch.Tensor


class _AnyGenerator(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _GeneratorOnCpu(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_on_cpu(device))


class _TensorsOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "cuda":
            return args[0].to(_on_cpu("cuda"))
        if function is torch.nn.functional.dropout and _is_fused_on_gpus(*args, **kwargs):
            return torch.native_dropout(args[0], args[1] if len(args) > 1 else kwargs["p"], True)[0]
        if name == "to" and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def _move_tensors_to_cpu() -> None:
    def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
        with _TensorsOnCpu():  # a mode is off inside the call that it handles
            return original(*args, **kwargs)

    _TensorsOnCpu().__enter__()
    torch.Generator = _GeneratorOnCpu
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    with contextlib.suppress(AttributeError):  # before torch 2.3
        intercept(torch.autograd.graph, "_engine_run_backward", backward)


def _move_settings_to_cpu() -> None:
    from torch.distributed._tensor import DeviceMesh

    for kind in (torch.autocast, DeviceMesh):
        change_arguments(kind, "__init__", device_type=_on_cpu)
    for kind in (DeviceContext, ShardedGradScaler, *torch.cuda.amp.GradScaler.__mro__[:-1]):
        change_arguments(kind, "__init__", device=_on_cpu)
    change_arguments(FSDP, "__init__", device_id=lambda _: CPU, cpu_offload=_without_offload)
    change_arguments(torch, "load", map_location=_on_cpu)
    change_arguments(safetensors.torch, "load_file", device=_on_cpu)
    change_arguments(dist, "barrier", device_ids=lambda _: None)
    for name in ("init_process_group", "new_group"):
        change_arguments(dist, name, backend=collectives, device_id=lambda _: None)
    for name in ("broadcast_object_list", "send_object_list", "recv_object_list"):
        if hasattr(dist, name):
            change_arguments(dist, name, device=lambda _: None)
    with contextlib.suppress(ImportError):  # before torch 2.3
        from torch.nn import attention

        change_arguments(attention, "sdpa_kernel", backends=lambda _: [attention.SDPBackend.MATH])


def _training_arguments(original: Original, arguments: Any) -> None:
    arguments.use_cpu, arguments.tf32, arguments.ddp_backend = True, None, None
    if getattr(arguments, "use_liger_kernel", False):
        stood_in["the model's own layers for Liger's kernels"] = None
        arguments.use_liger_kernel = False
    if arguments.fp16:
        arguments.fp16 = False
        setattr(arguments, precision("fp16"), True)
    original(arguments)


def _from_pretrained(original: Original, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device_map") not in (None, "meta", "cpu"):
        kwargs["device_map"] = None
    if "flash" in str(kwargs.get("attn_implementation")):
        stood_in[_NO_FLASH] = kwargs["attn_implementation"] = None
    return original(*args, **kwargs)


def _make_model(original: Original, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if "flash" in str(getattr(config, "_attn_implementation", "")):
        stood_in[_NO_FLASH] = config._attn_implementation = None
    original(model, config, *args, **kwargs)
