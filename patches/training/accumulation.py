"""Steps of several batches."""

import contextlib
from typing import Any

from fsdp_compat.engine import this_process
from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.trainer_sharding import uses_fsdp
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.offload import fetch_gradient, has_gradient_on_device, host_gradient, is_offloaded
from fsdp_compat.fsdp.param_groups import flat_shards
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import stage_of
from fsdp_compat.fsdp.targets import FSDP1_HANDLE
from fsdp_compat.fsdp.units import is_fsdp1, is_fsdp2, uncompiled

OFFLOADS = Demand()


class Offloading(Handler):
    fsdp = 1

    @classmethod
    def start(cls, model: ShardedModel) -> None:
        if any(map(is_offloaded, model.groups)):
            OFFLOADS.turn_on()


def prepare_gradient(original: Original, handle: Any) -> None:
    if (earlier := host_gradient(handle)) is not None and earlier.any():
        announce(
            WITH_OFFLOAD.id,
            "with CPU offload, a backward pass adds to the gradients and does not replace them. If your script adds up "
            "the passes' gradients itself, remove that",
        )
        fetch_gradient(handle)
    original(handle)


def sharded_grad(original: Original, handle: Any) -> Any:
    """A forward pass would give the parameters their last gradients again, although `zero_grad` has dropped them."""
    if is_offloaded(handle) and stage_of(handle) == "FORWARD" and not has_gradient_on_device(handle):
        return flat_shards(handle)[0].grad
    return original(handle)


WITH_OFFLOAD = Patch(
    id="offload-accumulation",
    fixes="gradients accumulate under FSDP1 with CPU offload",
    symptom="With CPU offload, a step of several batches trains on the last batch alone",
    cause="""
        With CPU offload, FSDP1 copies each reduced gradient to the host, over the one that is there. So a step of
        several backward passes outside `no_sync` trains on the last of them alone. The patch brings a gradient that
        is not zero back to the device, where FSDP adds to it as without offload. Delete it when torch does so itself.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/73784",
    needs=("unused-parameters-fsdp1",),  # or a unit that a pass has skipped holds an old gradient
    targets=(
        Wrap(FSDP1_HANDLE, "FlatParamHandle.prepare_gradient_for_backward", prepare_gradient, demand=OFFLOADS),
        Wrap(FSDP1_HANDLE, "FlatParamHandle.sharded_grad", sharded_grad, demand=OFFLOADS),
        *events.each_model(Offloading),
    ),
)


def no_sync(original: Original, accelerator: Accelerator, model: Module) -> Any:
    root = uncompiled(model)
    if is_fsdp1(root) and root.cpu_offload.offload_params and not this_process.registry.is_on("offload-accumulation"):
        warn_once(
            "sharded-accumulation has no effect under FSDP1 with CPU offload while offload-accumulation is off, since "
            "each reduction would overwrite the one before. Turn that patch on."
        )
    elif is_fsdp2(root) or (is_fsdp1(root) and root.sharding_strategy.name != "NO_SHARD"):
        note(SHARDED.id, "gradients are reduced after every batch and accumulate as shards")
        return contextlib.nullcontext()
    return original(accelerator, model)


SHARDED = Patch(
    id="sharded-accumulation",
    fixes="gradients stay sharded during gradient accumulation",
    symptom="The job fits with gradient_accumulation_steps=1 and runs out of memory with 2",
    cause="""
        Trainer and accelerate enter `no_sync` for all but the last batch of an accumulated step. FSDP then keeps each
        unit's whole gradient on every rank. With this patch every batch is reduced at once, and the shards add up to
        the same gradient. It is opt-in because it trades that memory for traffic. It mends a default rather than a
        fault, so no release will make it unnecessary.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range()},
    opt_in=True,
    collective="FSDP's gradient reductions run for every batch of an accumulated step, not only for the last",
    upstream="https://github.com/huggingface/accelerate/pull/2531",
    targets=(Wrap("accelerate.accelerator", "Accelerator.no_sync", no_sync),),
)


def inner_training_loop(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if not uses_fsdp(trainer):
        return original(trainer, *args, **kwargs)
    note(LAST_BATCH.id, "the gradients of a step's last batch are reduced")
    with overriding(trainer.accelerator, {"no_sync": lambda model: contextlib.nullcontext()}):
        return original(trainer, *args, **kwargs)


def loop_with_short_epochs(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    from transformers.trainer_utils import has_length

    def no_sync(model: Module) -> Any:
        batches = trainer.callback_handler.train_dataloader
        if not has_length(batches) or len(batches) >= trainer.args.gradient_accumulation_steps:
            return usual(model)
        note(LAST_BATCH.id, "an epoch is shorter than the accumulation, so the gradients of every batch are reduced")
        return contextlib.nullcontext()

    if not uses_fsdp(trainer):
        return original(trainer, *args, **kwargs)
    usual = trainer.accelerator.no_sync
    with overriding(trainer.accelerator, {"no_sync": no_sync}):
        return original(trainer, *args, **kwargs)


LOOP = "transformers.trainer", "Trainer._inner_training_loop"
LAST_BATCH = Patch(
    id="trainer-last-batch",
    fixes="Trainer before transformers 4.46.3 steps on reduced gradients",
    symptom="In optimizer.step: The size of tensor a (...) must match the size of tensor b (...)",
    cause="""
        In transformers 4.46.2, Trainer runs the last batch of each step in `no_sync`, and not the others. Earlier
        releases run the last batch in it when an epoch has fewer batches than a step should. The optimizer then meets
        gradients that were never reduced. Here every batch of such a job is reduced. Delete this patch when those
        releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range(fixed="4.46.3")},
    upstream="https://github.com/huggingface/transformers/issues/33413",
    targets=(
        Wrap(*LOOP, inner_training_loop, when={"transformers": Range("4.46.2")}),
        Wrap(*LOOP, loop_with_short_epochs, when={"transformers": Range(fixed="4.46.2")}),
    ),
)
