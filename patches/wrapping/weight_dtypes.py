"""The dtypes in which FSDP2 stores weights, and reduces their gradients."""

from typing import Any

from fsdp_compat.engine import marks, versions
from fsdp_compat.engine.library_types import Accelerator, Module, Tensor
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import ordinary_tensors, overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers.table import live_optimizers
from fsdp_compat.fsdp import dtypes, events
from fsdp_compat.fsdp.param_groups import holds_packed, reshard
from fsdp_compat.fsdp.quantized import is_4bit
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import param_groups, precision_of, state_of
from fsdp_compat.fsdp.targets import FSDP2_GROUP
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import is_fsdp2, modules_in, uncompiled, units

_LEFT_NARROW = "_fsdp_compat_left_narrow"  # on the state of a root whose base stock would have cast


def prepare_model(original: Original, accelerator: Accelerator, model: Module) -> Any:
    import torch

    is_base = hasattr(model, "peft_config")  # another frozen model may be a moving average, which needs fp32
    narrow = any(param.element_size() < 4 and not param.requires_grad for param in model.parameters())
    if accelerator.mixed_precision == "no" or not (is_base and narrow):
        return original(accelerator, model)
    move = model.to

    def to(*args: Any, **kwargs: Any) -> Any:
        if args != (torch.float32,) or kwargs:
            return move(*args, **kwargs)
        announce(FROZEN_BASE.id, "frozen weights keep their dtype, and only those that train are cast to fp32")
        if is_fsdp2(root := uncompiled(model)):
            marks.mark(FROZEN_BASE.id, state_of(root), _LEFT_NARROW)
        return model._apply(lambda tensor: tensor.float() if tensor.requires_grad else tensor)

    with overriding(model, {"to": to}):
        return original(accelerator, model)


class FrozenBase(Handler):
    """A weight that is unfrozen later gets the fp32 shard that it has on stock."""

    fsdp = 2

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.narrow = dtypes.stored_in_16_bits(model.groups)

    @classmethod
    def start(cls, model: ShardedModel) -> "FrozenBase | None":
        return cls(model) if _LEFT_NARROW in vars(model.root) else None

    def forward_begun(self, *_: Any) -> None:
        if any(map(dtypes.trains, self.narrow)):
            widen_unfrozen(self.model.groups)
            self.narrow = dtypes.stored_in_16_bits(self.model.groups)


def widen_unfrozen(groups: list[Any]) -> None:
    import torch

    for param, group in dtypes.stored_in_16_bits(groups).items():
        if not dtypes.trains(param):
            continue
        with ordinary_tensors():
            reshard(group)
            shard = dtypes.store_in_fp32(group, param)
            for state in (optimizer.state.get(shard, {}) for optimizer in live_optimizers()):
                for name, value in state.items():
                    if torch.is_tensor(value) and value.is_floating_point() and value.element_size() == 2:
                        state[name] = value.float()


def load_model(
    original: Original, fsdp_plugin: Any, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any
) -> Any:
    """A 16-bit shard would round what is loaded into it."""
    root = uncompiled(model)
    if is_fsdp2(root) and _LEFT_NARROW in vars(state_of(root)):
        widen_unfrozen([group for unit in units(root) for group in param_groups(state_of(unit))])
    return original(fsdp_plugin, accelerator, model, *args, **kwargs)


FROZEN_BASE = Patch(
    id="frozen-base-dtype",
    fixes="under FSDP2 with mixed precision, a frozen bf16 base stays in bf16",
    symptom="LoRA needs more memory under FSDP2 than under FSDP1, and the base model comes out in fp32",
    needs=("mixed-dtype-units",),
    after=("resume-weights",),
    cause="""
        Under FSDP2 with mixed precision, accelerate 1.6 to 1.12 casts the whole model to fp32. Only the weights that
        train need fp32. A frozen bf16 base doubles in memory and in every checkpoint. A weight that is unfrozen
        later is cast before its next pass. Delete this patch when those releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("1.6.0", "1.13.0")},
    upstream="https://github.com/huggingface/accelerate/issues/3844",
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),
        Wrap("accelerate.utils.fsdp_utils", "load_fsdp_model", load_model),
        dtypes.REDUCTION,
        *events.each_model(FrozenBase),
    ),
)


def make_master_weights(original: Original, accelerator: Accelerator, model: Module) -> Any:
    """Later releases too leave out a model that is sharded already or holds 4-bit weights."""
    is_left_out = is_fsdp2(uncompiled(model)) or any(map(is_4bit, modules_in(model)))
    model = original(accelerator, model)
    policy = accelerator.state.fsdp_plugin.mixed_precision_policy
    if is_left_out or accelerator.mixed_precision == "no" or getattr(policy, "param_dtype", None) is None:
        return model
    if any(map(lacks_master, model.parameters())):
        announce(
            MASTER_WEIGHTS.id,
            "16-bit weights that train are kept in fp32, which doubles their memory and their optimizer's; if they "
            "must stay in 16 bits, turn mixed precision off, or freeze a model that only evaluates",
        )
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


class FrozenUnits(Handler):
    fsdp = 2

    def __init__(self, model: ShardedModel, frozen: dict[Any, Any]) -> None:
        super().__init__(model)
        self.frozen = frozen  # each parameter of a frozen group, with that group

    @classmethod
    def start(cls, model: ShardedModel) -> "FrozenUnits | None":
        casting = [
            state for state in model.states if precision_of(state).param_dtype or precision_of(state).reduce_dtype
        ]
        groups: list[Any] = [group for state in casting for group in param_groups(state)]
        frozen = [group for group in groups if not any(map(dtypes.trains, group.fsdp_params))]
        return cls(model, {param: group for group in frozen for param in group.fsdp_params}) if frozen else None

    def backward_begun(self) -> None:
        for param in list(filter(dtypes.trains, self.frozen)):
            note(UNFREEZING.id, "a unit that has been unfrozen gets the dtypes that its gradients need")
            dtypes.reduce_like(self.frozen.pop(param), param)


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
    targets=events.each_model(FrozenUnits),
)
