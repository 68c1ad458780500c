"""Errors that no patch cures, for `why`. Where a patch has the same signature, the error has several causes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limit:
    id: str
    signatures: tuple[str, ...]  # as a patch's; one that starts with plain text is searched many times faster
    cause: str
    way_out: str


REFUSAL = Limit(
    id="refusal",
    signatures=(
        r"FsdpCompatError: .*",
        r"GuardError: .*",
        r"fsdp_compat\.[\w.]+(Error|Exception): .*",  # a subclass, which may bear a built-in error's name
    ),
    cause="fsdp_compat stopped the job itself, because it could not go on correctly.",
    way_out="Do what the message says. The guard's goes on for several lines, which name the ranks and the module.",
)

OTHER_ENGINE = Limit(
    id="other-engine",
    signatures=(
        r"deepspeed/runtime/[\w/]+\.py\", line \d+, in",
        r"torch/nn/parallel/distributed\.py\", line \d+, in",
        r"Expected to have finished reduction in the prior iteration",
    ),
    cause="The error comes from DeepSpeed or DistributedDataParallel, and the patches touch only FSDP.",
    way_out="If you meant to use FSDP, check distributed_type in accelerate's config, and Trainer's arguments.",
)

LIMITS = (
    REFUSAL,
    OTHER_ENGINE,
    Limit(
        id="out-of-memory",
        signatures=(r"CUDA out of memory", r"OutOfMemoryError"),
        cause="The message does not tell whether the model is badly sharded or the job is too large.",
        way_out="Run the job with FSDP_COMPAT_EXPLAIN=1, which shows the units and what each rank holds. The import "
        "saves memory where auto wrap made one unit, and for LoRA. If the job fits only without gradient "
        "accumulation, set FSDP_COMPAT_ENABLE=sharded-accumulation.",
    ),
    Limit(
        id="ranks-out-of-step",
        signatures=(
            r"Watchdog caught collective operation timeout",
            r"Timed out waiting \d+ms for (recv|send)",
            r"Forward order differs across ranks",
        ),
        cause="Some rank took another path, was slow or died, or the link between the cards is faulty.",
        way_out="Look for an earlier error on another rank. Otherwise run the job with the import and "
        "FSDP_COMPAT_GUARD=1, which names the ranks and the module.",
    ),
    Limit(
        id="not-only-fsdp",
        signatures=(
            r"KeyError: (None|True|False)$",
            r"'NoneType' object has no attribute 'param_groups'",
            r"must match .* at non-singleton dimension 3",
            r"Recomputed values for the following tensors have different metadata",
            r"Inplace update to inference tensor",
            r"Inference tensors (cannot be saved|do not track)",
            r"attempting to assign a gradient with dtype",
            r"Unsupported global: GLOBAL numpy",
            r"Attempted to access the data pointer on an invalid python storage",
        ),
        cause="This error also occurs in jobs without FSDP.",
        way_out="`python -m fsdp_compat verify SCRIPT` runs the job unsharded too. If it fails there, no patch helps.",
    ),
    Limit(
        id="weight-outside-forward",
        signatures=(
            r"'weight' must be 2-D",
            r"weight should have at least three dimensions",
            r"mat2 must be a matrix, got 1-D tensor",
            r"size mismatch, got input \(\d+\), mat",
            r"got (?<![:\w] got )mixed torch\.Tensor and DTensor",
            r"aten\.[a-z]\w*[a-z]\.\w+:? got mixed",
            r"out of bounds for storage of size 0",
            r"its data is not allocated yet",
            r"Output 0 of View\w* is a view and its base or another view of its base has been modified",
        ),
        cause="A weight was used while it was a shard. The patches cover generate, calls of the model's parts, and "
        "reads inside its forward under auto wrap. They do not cover other reads of a weight, hand-made units, tensor "
        "parallelism or DeepSpeed.",
        way_out="Move the computation into the model's forward, or read the weight inside fsdp_compat.gathered(model).",
    ),
    Limit(
        id="whole-tensor-and-shard",
        signatures=(r"aten\.(_\w+|\w+_)\.\w+:? got mixed",),
        cause="Code that expects whole weights met FSDP2's shards, in an edit or a moving average of your own.",
        way_out="Edit inside fsdp_compat.gathered(model, write=True), or keep the average in copy.deepcopy(model).",
    ),
    Limit(
        id="layer-not-in-model",
        signatures=(r"Could not find the transformer layer class",),
        cause="If transformer_layer_cls_to_wrap names a class that the model lacks, no patch corrects it.",
        way_out="Correct the name, or remove the setting: with the import, auto wrap finds the blocks.",
    ),
    Limit(
        id="mixed-unit",
        signatures=(r"Must flatten tensors with uniform", r"FSDP expects uniform original parameter dtype"),
        cause="The patches leave hand-made FSDP1 units as they are, and FSDP2 needs one dtype of all that trains in a "
        "unit.",
        way_out="Cast the unit's parameters to one dtype. For frozen beside trainable ones, set use_orig_params=True.",
    ),
    Limit(
        id="split-tie",
        signatures=(r"is shared with a parameter already managed by another", r"are one trainable parameter, and this"),
        cause="Hand-made units that split a tied weight cannot be corrected.",
        way_out="Leave both holders to a unit that contains both, or pass them to one fully_shard call as a list.",
    ),
    Limit(
        id="own-checkpoint-code",
        signatures=(
            r"Attempted to access the data pointer on an invalid python storage",
            r"Size\(\[\d+\]\) from checkpoint, the shape in current model is torch\.Size\(\[\d+, ",
            r"Size mismatch between saved torch\.Size\(\[\d+, [\d, ]+\]\) and current: torch\.Size\(\[\d+\]\)",
            r"Missing optimizer state for parameter",
            r"Missing key in checkpoint state_dict: optimizer",
            r"is not in the optimizer state\.",
            r"The state of _OptimStateKey.* is empty",
        ),
        cause="The patches cover saving and resuming through Trainer, accelerate, and save_pretrained of transformers "
        "and peft. Direct calls of torch's state dicts keep their faults, as in diffusers, Lightning or your own code.",
        way_out="Call accelerator.save_state and load_state, or accelerator.get_state_dict, on every rank.",
    ),
    Limit(
        id="no-cpu-back-end",
        signatures=(r"No backend type associated with device type cpu",),
        cause="A collective got a tensor on the host, as under CPU offload. Only clip_grad_norm_ is patched for that.",
        way_out='Call init_process_group("cuda:nccl,cpu:gloo") before anything else makes the group.',
    ),
    Limit(
        id="failed-write",
        signatures=(r"PytorchStreamWriter failed writing file", r"No space left on device"),
        cause="The disk is full or failing. The import keeps a failed save from spoiling a resume, and no more.",
        way_out="Free some space, or save elsewhere.",
    ),
)
