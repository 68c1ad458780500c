"""torch's `clip_grad_norm_` sees only this rank's part of FSDP1's gradients, so each rank clips by another norm.

accelerate avoids that only when it gets exactly `model.parameters()`. Under FSDP2 the norm that comes back is one
rank's part on older torch. Delete this patch when neither FSDP1 nor that torch is supported.
"""

import operator
import weakref
from typing import Any

from fsdp_compat.problems import FsdpCompatError, note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module

_fsdp1_roots: "weakref.WeakSet[Any]" = weakref.WeakSet()
_fsdp2_roots: "weakref.WeakSet[Any]" = weakref.WeakSet()


def init_fsdp1(original: Original, state: Any, root: Any) -> None:
    original(state, root)
    _fsdp1_roots.add(state)


def init_fsdp2(original: Original, state: Any) -> None:
    original(state)
    _fsdp2_roots.add(state)


def clip_in_torch(
    original: Original,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not _fsdp1_roots and not _fsdp2_roots:
        return original(parameters, max_norm, norm_type, error_if_nonfinite, *args, **kwargs)
    from fsdp_compat.toolkit.gradient_norms import clip, fsdp1_groups, is_dtensor, replicated

    params = [parameters] if hasattr(parameters, "grad") else list(parameters)
    fsdp1 = fsdp1_groups(_fsdp1_roots)
    has_fsdp1_shards = any(id(param) in fsdp1 for param in params) if params else bool(fsdp1)
    meshes = {param.device_mesh if is_dtensor(param) else None for param in params if param.grad is not None}
    if not has_fsdp1_shards and len(meshes) < 2:
        norm = original(params, max_norm, norm_type, error_if_nonfinite, *args, **kwargs)
        return replicated(norm) if is_dtensor(norm) else norm
    if float(norm_type) <= 0:
        raise FsdpCompatError(f"sharded gradients cannot be clipped with norm_type={norm_type}. Use a positive one.")
    note(PATCH.id, "gradients are clipped by their norm over all ranks")
    device = next(iter(_fsdp1_roots)).compute_device if _fsdp1_roots else next(iter(_fsdp2_roots))._device
    return clip(params, fsdp1, device, float(max_norm), float(norm_type), error_if_nonfinite)


def clip_in_accelerate(
    original: Original, accelerator: Any, parameters: Any, max_norm: float, norm_type: Any = 2
) -> Any:
    import torch

    if accelerator.distributed_type != "FSDP" or not accelerator._models:
        return original(accelerator, parameters, max_norm, norm_type)
    params = [parameters] if torch.is_tensor(parameters) else list(parameters)
    first = list(accelerator._models[0].parameters())
    # accelerate compares the lists with `==`, which raises for any other list of the same length.
    if len(params) == len(first) and all(map(operator.is_, params, first)):
        return original(accelerator, params, max_norm, norm_type)
    accelerator.unscale_gradients()
    norm = torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)
    returns_plain_tensors = hasattr(accelerator, "_clip_grad_norm_dtensor_aware")
    return norm.full_tensor() if returns_plain_tensors and hasattr(norm, "full_tensor") else norm


PATCH = Patch(
    id="clip-grad-norm",
    fixes="clipping uses and returns the norm over all ranks, for any list of parameters",
    symptom="grad_norm differs from rank to rank, or is smaller than on one GPU",
    signatures=(r"if parameters == \[p for p in model\.parameters\(\)\]",),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="one all-reduce of a number in each call of torch's clip_grad_norm_ on sharded gradients",
    targets=(
        Wrap("torch.nn.utils.clip_grad", "clip_grad_norm_", clip_in_torch),
        Wrap("accelerate.accelerator", "Accelerator.clip_grad_norm_", clip_in_accelerate, when={"accelerate": Range()}),
        Wrap("torch.distributed.fsdp._runtime_utils", "_share_state_and_init_handle_attrs", init_fsdp1),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._init_shared_state", init_fsdp2, when={"torch": Range("2.4")}),
    ),
)
