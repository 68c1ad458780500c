"""Forward passes that leave FSDP unfit to train on."""

from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import ordinary_tensors
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import (
    computes_in_lower_precision,
    has_shards,
    is_for_inference_only,
    keeps_original_parameters,
)
from fsdp_compat.fsdp.passes.unfinished import end_forward, is_in_forward
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import ParamGroup, UnitState, is_root, param_groups, runs_on_copy, stage_of
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_RUNTIME, FSDP2_GROUP, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.units import inner, is_fsdp1, units

WRITES_BACK = "_fsdp_compat_writes_back"
SUMMONS, INFERENCE = Demand(), Demand()


def before_summon(state: UnitState, writeback: bool) -> None:
    if stage_of(state) != "SUMMON_FULL_PARAMS":  # torch ignores a summon inside another
        marks.mark(IN_SUMMON.id, state, WRITES_BACK, writeback)
    SUMMONS.turn_on()


def forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if stage_of(unit) != "SUMMON_FULL_PARAMS" or runs_on_copy(unit):
        return original(unit, *args, **kwargs)
    if _trains_safely(unit):
        return original(unit, *args, **kwargs)

    from fsdp_compat.features.generate.on_demand import Gathering

    would_overwrite = vars(unit).get(WRITES_BACK, True) and unit.sharding_strategy.name != "NO_SHARD"
    (announce if would_overwrite else note)(
        IN_SUMMON.id, "a forward pass inside summon_full_params overwrites no weight"
    )
    mixed_precision = is_root(unit) or not _fed_full_precision(unit, [*args, *kwargs.values()])
    with Gathering(units(unit), apart=False, mixed_precision=mixed_precision).open():
        if is_root(unit):
            return original(unit, *args, **kwargs)
        return inner(unit)(*args, **kwargs)  # FSDP's forward would only add its backward hooks


def _trains_safely(unit: Any) -> bool:
    """Is a backward pass possible, and torch's own forward harmless here? A copy would refuse that pass."""
    import torch

    def is_harmless(found: UnitState, handle: ParamGroup) -> bool:
        # Under mixed precision torch would keep the summoned copy, and a later save would read it.
        at_risk = vars(found).get(WRITES_BACK, True) or computes_in_lower_precision(handle)
        if not has_shards(handle):
            return keeps_original_parameters(handle) or not at_risk
        return keeps_original_parameters(handle) and not at_risk

    fsdp1 = filter(is_fsdp1, units(unit))
    return torch.is_grad_enabled() and all(is_harmless(one, handle) for one in fsdp1 for handle in param_groups(one))


def _fed_full_precision(unit: Any, inputs: list[Any]) -> bool:
    """Summoned weights are in full precision, and so is what a parent computes when called around its wrapper."""
    import torch

    first = next((value for value in inputs if torch.is_tensor(value) and value.is_floating_point()), None)
    return first is None or first.dtype != unit.mixed_precision.param_dtype


IN_SUMMON = Patch(
    id="forward-in-summon",
    fixes="a forward pass inside summon_full_params does not overwrite the weights",
    symptom="The loss jumps, or the model writes nonsense, after it was run inside summon_full_params",
    cause="""
        A forward pass inside `summon_full_params` reshards each FSDP1 unit that it runs. On leaving the block, torch
        takes that shard for the whole tensor and writes a slice of it over the rank's weights. This patch runs such a
        pass on the summoned weights and leaves them in place. Delete it when torch does, or refuses the pass.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1, "FullyShardedDataParallel.forward", forward, demand=SUMMONS),
        *events.before_summon(before_summon),
    ),
    upstream="https://github.com/huggingface/transformers/issues/34530",
)


def outside_inference_mode(original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not torch.is_inference_mode_enabled():
        return original(owner, *args, **kwargs)
    INFERENCE.turn_on()  # FSDP1 begins every pass, save and load with `_lazy_init`
    if is_fsdp1(owner) and is_for_inference_only(owner):
        return original(owner, *args, **kwargs)
    note(INFERENCE_MODE.id, "FSDP's own tensors are made outside inference mode")
    with ordinary_tensors():
        return original(owner, *args, **kwargs)


INFERENCE_MODE = Patch(
    id="inference-mode",
    fixes="training goes on after an evaluation under torch.inference_mode()",
    symptom="RuntimeError: Inplace update to inference tensor outside InferenceMode is not allowed",
    needs=("stale-after-eval",),
    cause="""
        FSDP makes its long-lived buffers and views during a forward pass, and keeps them for the next. Made under
        `torch.inference_mode()` they are inference tensors, which training may neither write to nor differentiate.
        This patch makes them outside that mode, unless the shards were made in it too. Delete it when torch does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1_RUNTIME, "_lazy_init", outside_inference_mode),
        Wrap(FSDP1_RUNTIME, "_unshard", outside_inference_mode, demand=INFERENCE),
        Wrap(FSDP1_RUNTIME, "_reshard", outside_inference_mode, demand=INFERENCE),
        Wrap(FSDP2_STATE, "FSDPState._lazy_init", outside_inference_mode, when=HAS_FSDP2),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.unshard", outside_inference_mode, when=HAS_FSDP2),
        Wrap(FSDP2_GROUP, "FSDPParamGroup.wait_for_unshard", outside_inference_mode, when=HAS_FSDP2, demand=INFERENCE),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/113203",
)


CHANGE = "units that a failed evaluation left gathered are freed"


def fsdp1_forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if torch.is_grad_enabled() or stage_of(unit) != "IDLE":
        return original(unit, *args, **kwargs)
    try:
        return original(unit, *args, **kwargs)
    except Exception:
        if is_in_forward(unit):
            announce(INTERRUPTED.id, CHANGE)
            end_forward(unit, unit, None)
        raise


class Unwinding(Handler):
    """FSDP2's own hook does not run after an exception, so the first evaluation adds one that does."""

    fsdp = 2
    hook: Any = None

    def forward_begun(self, module: Module, *_: Any) -> None:
        import torch

        if not torch.is_grad_enabled():
            self.hook = module.register_forward_hook(self.unwind, always_call=True)
            self.stand_down()

    def unwind(self, module: Module, args: Any, output: Any) -> None:
        import torch

        if output is None and not torch.is_grad_enabled():  # torch passes no output after an exception
            for state in filter(is_in_forward, reversed(self.model.states)):
                announce(INTERRUPTED.id, CHANGE)
                end_forward(state, module, args)

    def close(self) -> None:
        if self.hook:
            self.hook.remove()


INTERRUPTED = Patch(
    id="interrupted-eval",
    fixes="training goes on unchanged after an exception in an evaluation pass",
    symptom="After an error in evaluation was caught, some layers train on old weights, or: expected to be in states "
    "[<TrainingState.IDLE: 1>] but current state is TrainingState.FORWARD_BACKWARD",
    needs=("stale-after-eval",),
    after=("forward-in-summon",),
    cause="""
        An exception in a forward pass skips FSDP's bookkeeping after it, so the units that were running stay
        gathered. A job that catches the error, to skip a bad batch or try a smaller one, then trains on those stale
        copies or fails an assertion. For passes without gradients, this patch does that bookkeeping on the way out.
        Delete it when torch does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap(FSDP1, "FullyShardedDataParallel.forward", fsdp1_forward),
        *events.each_model(Unwinding),
    ),
)
