"""The dtypes in which FSDP2 stores weights, and reduces their gradients."""

from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Accelerator, Module, Tensor
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import dtypes
from fsdp_compat.fsdp.param_groups import holds_packed
from fsdp_compat.fsdp.quantized import is_4bit
from fsdp_compat.fsdp.targets import FSDP2_GROUP
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import is_fsdp2, modules_in, uncompiled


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
        dtypes.GRADIENTS_DIFFER.turn_on()  # if some of the others are unfrozen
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
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model), dtypes.REDUCTION),
)


def make_master_weights(original: Original, accelerator: Accelerator, model: Module) -> Any:
    """Later releases too leave out a model that is sharded already or holds 4-bit weights."""
    is_left_out = is_fsdp2(uncompiled(model)) or any(map(is_4bit, modules_in(model)))
    model = original(accelerator, model)
    policy = accelerator.state.fsdp_plugin.mixed_precision_policy
    if is_left_out or accelerator.mixed_precision == "no" or getattr(policy, "param_dtype", None) is None:
        return model
    if any(map(lacks_master, model.parameters())):
        announce(MASTER_WEIGHTS.id, "16-bit weights that train are kept in fp32, which doubles their memory")
        model._apply(lambda tensor: tensor.float() if lacks_master(tensor) else tensor)
        if any(param.element_size() < 4 for param in model.parameters()):
            dtypes.GRADIENTS_DIFFER.turn_on()  # if some of those are unfrozen
    return model


def lacks_master(tensor: Tensor) -> bool:
    """FSDP2 does not cast an ignored parameter for the pass, so that must keep the dtype which it computes in."""
    return tensor.requires_grad and tensor.element_size() < 4 and is_dtensor(tensor)


MASTER_WEIGHTS = Patch(
    id="master-weights",
    fixes="under FSDP2 with mixed precision, a model that was loaded in 16 bits gets fp32 weights to train",
    symptom="With accelerate 1.13, a model loaded in bf16 learns slowly, and its norms' weights never change",
    needs=("mixed-dtype-units",),
    cause="""
        accelerate 1.13 warns that it has cast the trainable weights to fp32, and throws the result of that cast away.
        An update below 0.4% of a bf16 weight is then lost. The patch casts the shards, so no rank holds a whole model
        in fp32. Frozen weights keep their dtype. Delete it when that release is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("1.13.0", "1.14.0"), "torch": Range("2.6")},
    upstream="https://github.com/huggingface/accelerate/issues/3979",
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", make_master_weights), dtypes.REDUCTION),
)


def init_dtypes(original: Original, group: Any) -> None:
    params = group.fsdp_params
    trainable = [param for param in params if param.sharded_param.requires_grad]
    checked = params if versions.matches(torch=Range(fixed="2.8.0")) else trainable
    if not differ_in_dtype(checked):
        return original(group)
    if differ_in_dtype(trainable):
        if any(param.sharded_param.is_complex() for param in trainable):  # no real dtype can carry their gradients
            return original(group)
        dtypes.GRADIENTS_DIFFER.turn_on()
    note(MIXED_UNITS.id, "the parameters of a unit may differ in dtype")
    for param in params:
        param.init_dtype_attrs(vars(param).get("mp_policy") or group.mp_policy)
        if holds_packed(param) or not param.orig_dtype.is_floating_point:  # a cast would corrupt quantized weights
            param.param_dtype = None
    candidates = trainable or [param for param in params if param.orig_dtype.is_floating_point] or params
    largest = max(candidates, key=lambda param: param.sharded_param.numel())
    alike = [param for param in trainable if param.orig_dtype == largest.orig_dtype]
    with overriding(group, {"fsdp_params": alike or candidates[:1]}):
        return original(group)


def differ_in_dtype(params: list[Any]) -> bool:
    return len({param.sharded_param.dtype for param in params}) > 1


MIXED_UNITS = Patch(
    id="mixed-dtype-units",
    fixes="an FSDP2 unit may hold weights of several dtypes, such as fp32 adapters or routers in a bf16 block",
    symptom="AssertionError: FSDP expects uniform original parameter dtype but got {torch.bfloat16, torch.float32}",
    cause="""
        FSDP2 demands one dtype of the trainable parameters in a unit, and before torch 2.8 of the frozen ones too.
        peft puts fp32 adapters next to bf16 weights, and transformers loads routers in fp32. FSDP2 can gather such a
        mix, and since torch 2.15 it can reduce one, so the patch shows the check only one dtype. On older releases
        each dtype's gradients get their own reduction. Delete it when FSDP2 drops the check.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4")},
    upstream="https://github.com/pytorch/pytorch/issues/156784",
    collective="before torch 2.15, a reduction for each further dtype among a unit's gradients",
    targets=(Wrap(FSDP2_GROUP, "FSDPParamGroup._init_mp_dtypes", init_dtypes), dtypes.REDUCTION),
)


def init_frozen_dtypes(original: Original, group: Any) -> None:
    original(group)
    floats = [param for param in group.fsdp_params if param.orig_dtype.is_floating_point]
    is_frozen = not any(param.sharded_param.requires_grad for param in group.fsdp_params)
    if is_frozen and floats and not differ_in_dtype(floats):
        note(UNFREEZING.id, "a frozen unit gets the dtypes that its gradients would need")
        dtypes.reduce_like(group, floats[0])


UNFREEZING = Patch(
    id="unfrozen-units",
    fixes="under FSDP2's mixed precision, a unit that is frozen in the first pass can be trained later",
    symptom="After unfreezing: attempting to assign a gradient with dtype 'c10::BFloat16' to a tensor with ...",
    cause="""
        torch 2.8 to 2.13 take a unit's dtypes from the parameters that train at its first pass. A unit that is
        unfrozen later has none, so it reduces its gradients in 16 bits whatever the policy says, and cannot assign
        them to fp32 shards. Delete this patch when those releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.8.0", "2.14.0")},
    upstream="https://github.com/pytorch/pytorch/issues/186998",
    targets=(Wrap(FSDP2_GROUP, "FSDPParamGroup._init_mp_dtypes", init_frozen_dtypes),),
)
