"""The optimizer's state in a checkpoint."""

from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import is_sharded
from fsdp_compat.ranks.agreement import from_every_rank

SAVE_ARGUMENTS = ("fsdp_plugin", "accelerator", "model", "optimizer", "output_dir")


def save_fsdp_optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.checkpoints.files import OPTIMIZER, Call
    from fsdp_compat.features.checkpoints.optimizers import OptimizerState

    call = Call(original, args, kwargs)
    state = OptimizerState.find(call)
    if state is None or not state.save(call.place(OPTIMIZER)):
        return original(*args, **kwargs)
    if not state.layout.fsdp1_units and not call.optimizer.state and "betas" in call.optimizer.defaults:
        announce(SAVING.id, "saving an optimizer that has taken no step does not count as its first step")
    return note(SAVING.id, "optimizer state is saved as it is, for the parameters that have any")


SAVING = Patch(
    id="checkpoint-optimizer",
    fixes="saving the optimizer leaves it as it was, and works when some parameters have no state",
    symptom="RuntimeError: ... is not in the optimizer state, or a run that differs after an early save",
    cause="""
        Saving the optimizer changes the run, or crashes. Under FSDP2 torch steps an optimizer that has no state yet,
        so Adam's count is one too high from then on. FSDP1 refuses a unit in which a trainable parameter has no
        state, cannot shard a scalar's state, and gathers over all ranks under hybrid sharding. Here the same files
        are written from the state itself. Delete this patch when torch reads optimizer state without these limits.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "save_fsdp_optimizer", save_fsdp_optimizer, arguments=SAVE_ARGUMENTS),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/164929",
    collective="one gather for each state tensor in place of FSDP's own, and an exchange of errors, in each checkpoint",
)


LOAD_ARGUMENTS = ("fsdp_plugin", "accelerator", "model", "optimizer", "input_dir")


def load_fsdp_optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.checkpoints.files import OPTIMIZER, Call
    from fsdp_compat.features.checkpoints.optimizers import OptimizerState

    call = Call(original, args, kwargs)
    state, place = OptimizerState.find(call), call.place(OPTIMIZER)
    was_empty = not any(call.optimizer.state.values())
    if state is not None and state.load(place):
        is_mended = not state.layout.fsdp1_units and versions.matches(accelerate=Range("1.13.0"))
        differs = was_empty and any(call.optimizer.state.values()) and place.sharded and not is_mended
        say = announce if differs else note
        return say(RESUMING.id, "the optimizer goes on from the checkpoint's state, where accelerate would restart it")
    result = original(*args, **kwargs)
    # accelerate had to load this optimizer itself, so see that it did.
    if place.sharded and call.layout(call.model) and not any(from_every_rank(any(call.optimizer.state.values()))):
        source = place.open(call.accelerator.device)
        if source and any(source.contents.get("state", {}).values()):
            raise FsdpCompatError(
                f"The state in {source.path} cannot be restored into this kind of optimizer, which would start afresh. "
                "Use FULL_STATE_DICT checkpoints with it, or one of torch's own optimizers."
            )
    return result


RESUMING = Patch(
    id="resume-optimizer",
    fixes="a resumed optimizer has exactly the saved state, on any number of ranks",
    symptom="The loss jumps after resuming from a sharded checkpoint, or: Missing optimizer state for parameter",
    signatures=(r"Missing key in checkpoint state_dict: optimizer\.state",),
    cause="""
        `load_fsdp_optimizer` reads a sharded checkpoint into a new optimizer's empty state, so Adam silently
        restarts. Under FSDP2 torch also demands state for parameters that never had a gradient. Here the checkpoint
        says what state there is, and each rank fills its own shards. Delete this patch when accelerate restores
        exactly what it saved.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "load_fsdp_optimizer", load_fsdp_optimizer, arguments=LOAD_ARGUMENTS),
    ),
    upstream="https://github.com/huggingface/accelerate/issues/3971",
    collective="one broadcast for each tensor of a full checkpoint, and an exchange of errors, in each load",
)


def get_state(original: Original, model: Module, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model):  # tensor parallelism has DTensors too
        return original(model, optimizers, *args, **kwargs)
    from fsdp_compat.features.optimizers.first_state import state_before_first_step

    added = []
    for optimizer, group in [(each, group) for each in optimizers if each.state for group in each.param_groups]:
        for parameter in group["params"]:
            is_unused = is_dtensor(parameter) and parameter.requires_grad and not optimizer.state.get(parameter)
            if is_unused and (zeros := state_before_first_step(optimizer, group, parameter)):
                note(
                    UNUSED_STATE.id,
                    "a parameter that has had no gradient is saved with the state that it would start from",
                )
                optimizer.state[parameter] = zeros
                added.append((optimizer, parameter))
    try:
        return original(model, optimizers, *args, **kwargs)
    finally:
        for optimizer, parameter in added:
            del optimizer.state[parameter]


UNUSED_STATE = Patch(
    id="unused-optimizer-state",
    fixes="a checkpoint from torch's get_optimizer_state_dict resumes under FSDP2 although a parameter was never used",
    symptom="RuntimeError: Missing optimizer state for parameter '...' in checkpoint",
    cause="""
        A parameter that never had a gradient has no optimizer state, and torch's checkpoint loader demands some. So
        Lightning, and any script that calls `get_optimizer_state_dict`, cannot resume under FSDP2. Here such a
        parameter is saved with the state that it would start from. Delete this patch when torch's loader allows
        missing state.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4")},
    upstream="https://github.com/pytorch/pytorch/pull/192307",
    targets=(Wrap("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict", get_state),),
)
