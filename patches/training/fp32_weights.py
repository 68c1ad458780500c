"""Weights that FSDP2's mixed precision must not cast with the rest of their unit."""

import weakref
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.precision import passes
from fsdp_compat.features.training.precision.declared import declared_fp32
from fsdp_compat.features.training.precision.norms import is_plain_norm
from fsdp_compat.features.training.precision.passes import MendedPasses
from fsdp_compat.fsdp import compiling, dtypes, events
from fsdp_compat.fsdp.owners import unit_around
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import precision_of, state_of
from fsdp_compat.fsdp.targets import FSDP2_GROUP
from fsdp_compat.fsdp.tensors import is_compiling
from fsdp_compat.fsdp.units import Holder, class_name, is_unit

_KEEPS = Demand()
_watches: "weakref.WeakKeyDictionary[Module, Any]" = weakref.WeakKeyDictionary()  # a hook for each norm
_recast: "weakref.WeakSet[Module]" = weakref.WeakSet()


class DeclaredWeights(Handler):
    """What flows out of such a weight is fp32, and the next operation may refuse it beside 16-bit weights.

    Passes get help with that until each module with such a weight has run without needing any.
    """

    fsdp = 2

    def __init__(self, model: ShardedModel, declared: set[Holder]) -> None:
        super().__init__(model)
        self.declared = declared
        self.untried: dict[bool, set[Module]] = {True: set(), False: set()}  # by the model's `training`
        self.needs_help = False

    @classmethod
    def start(cls, model: ShardedModel) -> "DeclaredWeights | None":
        casts = any(precision_of(state).param_dtype for state in model.states)
        if not casts or model.has_run or compiling.has_been_asked():  # compiled code could get no help
            return None
        declared = declared_fp32(model.module)
        return cls(model, declared) if declared else None

    def keep(self, group: Any) -> None:
        for module, name in dtypes.gather_in_fp32(group, lambda *holder: holder in self.declared):
            announce(
                DECLARED.id,
                f"mixed precision does not round {class_name(module)}.{name}, as the model asks; if that module's "
                "fp32 output meets a 16-bit layer outside the model's pass, cast it",
            )
            _KEEPS.turn_on()
            for untried in self.untried.values():
                untried.add(module)

    def may_need_help(self) -> bool:
        return self.needs_help or (all(self.untried.values()) and not compiling.has_been_asked())

    def inputs_ready(self, *_: Any) -> None:
        untried = self.untried[self.model.module.training]
        if self.needs_help:
            self.model.handlers[MendedPasses].mend()
        elif untried and not compiling.has_been_asked():
            mode, at_end = self.model.handlers[MendedPasses].mend()
            for module in list(untried):
                at_end.enter_context(module.register_forward_hook(lambda module, *_: untried.discard(module)))

            @at_end.callback
            def learn() -> None:
                self.needs_help = mode.has_mended


def keep_declared(original: Original, group: Any) -> None:
    original(group)
    if weights := DeclaredWeights.of(group):
        weights.keep(group)


def generate(original: Original, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A model inside the root, such as peft's base, generates without a pass of the root."""
    from fsdp_compat.features.training.precision.mending import Mending

    unit = model if is_unit(model) else unit_around(model)
    weights = None if unit is None else DeclaredWeights.of(state_of(unit))
    if not weights or weights.model.module is model or not weights.may_need_help():
        return original(model, *args, **kwargs)
    with Mending([]):
        return original(model, *args, **kwargs)


DECLARED = Patch(
    id="declared-fp32",
    fixes="under FSDP2's mixed precision, the weights that a model declares fp32, such as its routers, stay in fp32",
    symptom="With bf16 under FSDP2, a mixture of experts routes tokens differently than on one process",
    after=("float-inputs", "mixed-dtype-units"),
    cause="""
        A transformers model lists in `_keep_in_fp32_modules_strict` the weights that bf16 is too coarse for. FSDP2's
        policy rounds them like all others when it gathers them. Here they are gathered in fp32, in the same
        collective, and an operation that refuses their result beside 16-bit weights gets one dtype. Delete this patch
        when transformers and accelerate exempt those weights from the policy.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.6"), "transformers": Range("4.53.0")},
    upstream="https://github.com/verl-project/verl/pull/7165",
    collective="before torch 2.15, a second reduction in each unit that trains such a weight",
    targets=(
        Wrap(FSDP2_GROUP, "FSDPParamGroup._init_mp_dtypes", keep_declared),
        Wrap("transformers.generation.utils", "GenerationMixin.generate", generate, demand=_KEEPS),
        dtypes.REDUCTION,
        *events.each_model(DeclaredWeights),
        *passes.targets(),
    ),
)


def keep_beside_statistics(original: Original, group: Any) -> None:
    original(group)
    for module, _ in dtypes.gather_in_fp32(group, has_fp32_statistics):
        note(NORM_WEIGHTS.id, "a norm's weights stay in fp32, like its running statistics")
        if module not in _watches and not compiling.has_been_asked():
            _watches[module] = module.register_forward_pre_hook(widen_statistics)
            marks.on_undo(NORM_WEIGHTS.id, module, stop_watching)


def widen_statistics(norm: Module, args: Any) -> None:
    """A script's own cure may cast them to 16 bits in each pass. Otherwise the norm's first call ends the watch."""
    if is_compiling():
        return
    if norm.running_mean is not None and norm.running_mean.element_size() < norm.weight.element_size():
        norm.running_mean, norm.running_var = norm.running_mean.float(), norm.running_var.float()
        _recast.add(norm)
    elif norm not in _recast:
        stop_watching(norm)


def stop_watching(norm: Module) -> None:
    if hook := _watches.pop(norm, None):
        hook.remove()


def has_fp32_statistics(module: Module, name: str) -> bool:
    import torch

    if not is_plain_norm(module) or name not in ("weight", "bias") or not module.track_running_stats:
        return False
    return module.running_mean is not None and module.running_mean.dtype is torch.float32


NORM_WEIGHTS = Patch(
    id="batch-norm-precision",
    fixes="BatchNorm runs under FSDP2's mixed precision",
    symptom="Under FSDP2 with bf16, BatchNorm refuses its running_mean",
    after=("mixed-dtype-units",),
    cause="""
        FSDP2 casts a norm's weights and not its running statistics, and the kernel refuses that mix. Here the weights
        of torch's batch and instance norms are gathered in fp32 if their statistics are fp32, as under autocast. The
        activations stay in 16 bits. Delete this patch when FSDP2 exempts those norms, as FSDP1 does.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/torchtitan/issues/674",
    collective="before torch 2.15, a second reduction in each unit that trains such a norm",
    targets=(Wrap(FSDP2_GROUP, "FSDPParamGroup._init_mp_dtypes", keep_beside_statistics), dtypes.REDUCTION),
)
