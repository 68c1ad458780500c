"""The weights in a checkpoint."""

from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap

SAVE_ARGUMENTS = ("fsdp_plugin", "accelerator", "model", "output_dir")


def save_fsdp_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.checkpoints.files import MODEL, Call
    from fsdp_compat.features.checkpoints.weights import Weights

    call = Call(original, args, kwargs)
    weights = Weights.find(call)
    if weights is None:
        return original(*args, **kwargs)
    note(SAVING.id, "checkpoints get every trainable tensor, whole")
    return weights.save(call.place(MODEL), call.adapter_only)


SAVING = Patch(
    id="checkpoint-weights",
    fixes="a checkpoint holds every trainable tensor, whole",
    symptom="pytorch_model_fsdp.bin holds one rank's part of the adapter, or lacks a layer that was trained",
    needs=("resume-weights", "resume-random-state"),  # to resume from what it writes
    cause="""
        `save_fsdp_model` leaves weights out of a checkpoint, or cannot write it. With peft it asks
        `get_peft_model_state_dict` about the wrapped model: under FSDP2 a full checkpoint gets rank 0's shard only
        (accelerate before 1.15), and trainable tensors outside the active adapter are dropped. FSDP1's hooks cannot
        write a scalar parameter into a sharded checkpoint. Here the same files are written from the shards
        themselves. Delete this patch when accelerate writes every trainable tensor, whole.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(Wrap("accelerate.utils.fsdp_utils", "save_fsdp_model", save_fsdp_model, arguments=SAVE_ARGUMENTS),),
    upstream="https://github.com/huggingface/accelerate/pull/4206",
    collective="one gather for each tensor in place of FSDP's own, and an exchange of errors, in each checkpoint",
)


LOAD_ARGUMENTS = ("fsdp_plugin", "accelerator", "model", "input_dir")


def load_fsdp_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.checkpoints.files import MODEL, Call
    from fsdp_compat.features.checkpoints.weights import Weights

    call = Call(original, args, kwargs)
    weights = Weights.find(call, loading=True)
    if weights is None:
        return original(*args, **kwargs)
    note(RESUMING.id, "checkpoints are checked against the model, and loaded whole or not at all")
    place = call.place(MODEL)
    result = weights.load(place)
    drops_the_rest = weights.is_peft and call.adapter_only and (place.sharded or weights.layout.fsdp1_units)
    if drops_the_rest and weights.loaded_beyond_adapter:
        announce(RESUMING.id, "trained tensors outside the active adapter are loaded from the checkpoint too")
    loses_it = {"peft": Range("0.19")} if weights.layout.fsdp1_units else {"accelerate": Range(fixed="1.15")}
    if weights.is_peft and call.adapter_only and versions.matches(**loses_it):
        announce(
            RESUMING.id, "the whole adapter is loaded from the checkpoint, of which accelerate may lose all or part"
        )
    return result


RESUMING = Patch(
    id="resume-weights",
    fixes="resuming and load_best_model_at_end load every trainable tensor, or stop and name what is missing",
    symptom="After resume_from_checkpoint with LoRA the loss is back where it started",
    signatures=("Did not find param with FQN .*skipping it",),
    cause="""
        `load_fsdp_model` loads an adapter without checking what arrived, and wrapper names mislead peft's loader. A
        LoRA resume then loads nothing, rank 0's part only, or crashes under activation checkpointing. A file that is
        damaged raises on the rank that reads it and leaves the others waiting. Here the checkpoint is checked against
        the model first, and each rank fills its own shards. Delete this patch when accelerate loads adapters whole
        and strictly.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(Wrap("accelerate.utils.fsdp_utils", "load_fsdp_model", load_fsdp_model, arguments=LOAD_ARGUMENTS),),
    upstream="https://github.com/huggingface/accelerate/pull/4206",
    collective="one broadcast for each tensor of a full checkpoint, and an exchange of errors, in each load",
)
