"""Frozen 16-bit weights beside fp32 adapters, under FSDP2."""

from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.param_groups import holds_packed
from fsdp_compat.fsdp.targets import FSDP2_GROUP


def prepare_model(original: Original, accelerator: Accelerator, model: Module) -> Any:
    import torch

    # Another model's frozen weights may be unfrozen later, and must then be fp32 like the rest of their unit.
    stays_frozen = hasattr(model, "peft_config") or not any(param.requires_grad for param in model.parameters())
    narrow = any(param.element_size() < 4 and not param.requires_grad for param in model.parameters())
    if accelerator.mixed_precision == "no" or not (stays_frozen and narrow):
        return original(accelerator, model)
    move = model.to

    def to(*args: Any, **kwargs: Any) -> Any:
        if args != (torch.float32,) or kwargs:
            return move(*args, **kwargs)
        announce(FROZEN_BASE.id, "frozen weights keep their dtype, and only those that train are cast to fp32")
        return model._apply(lambda tensor: tensor.float() if tensor.requires_grad else tensor)

    with overriding(model, {"to": to}):
        return original(accelerator, model)


FROZEN_BASE = Patch(
    id="frozen-base-dtype",
    fixes="under FSDP2 with mixed precision, a frozen bf16 base stays in bf16",
    symptom="LoRA needs more memory under FSDP2 than under FSDP1, and the base model comes out in fp32",
    needs=("mixed-dtype-units",),
    cause="""
        Under FSDP2 with mixed precision, accelerate 1.6 to 1.12 casts the whole model to fp32. Only the weights that
        train need fp32. A frozen bf16 base doubles in memory and in every checkpoint. Delete this patch when those
        releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("1.6.0", "1.13.0")},
    upstream="https://github.com/huggingface/accelerate/issues/3844",
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),),
)


def init_dtypes(original: Original, group: Any) -> None:
    params = group.fsdp_params
    if len({param.sharded_param.dtype for param in params}) < 2:
        return original(group)
    note(MIXED_UNITS.id, "frozen parameters may differ in dtype from the rest of their unit")
    for param in params:
        param.init_dtype_attrs(group.mp_policy)
        if holds_packed(param) or not param.orig_dtype.is_floating_point:  # a cast would corrupt quantized weights
            param.param_dtype = None
    trainable = [param for param in params if param.sharded_param.requires_grad]
    floating = [param for param in params if param.orig_dtype.is_floating_point]
    with overriding(group, {"fsdp_params": trainable or floating[:1] or params[:1]}):
        return original(group)


MIXED_UNITS = Patch(
    id="mixed-dtype-units",
    fixes="an FSDP2 unit may hold fp32 adapters next to frozen bf16 weights",
    symptom="AssertionError: FSDP expects uniform original parameter dtype but got {torch.bfloat16, torch.float32}",
    cause="""
        Before torch 2.8, FSDP2 demands one dtype of all the parameters in a unit. peft puts fp32 adapters next to
        frozen bf16 weights. FSDP2 can gather such a mix, and needs one dtype only for the gradients, so the patch
        leaves frozen parameters out of the check. Delete it when torch 2.7 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4", "2.8.0")},
    upstream="https://github.com/pytorch/pytorch/pull/154103",
    targets=(Wrap(FSDP2_GROUP, "FSDPParamGroup._init_mp_dtypes", init_dtypes),),
)
