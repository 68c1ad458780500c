"""Errors that no patch cures, for `why`. Where a patch has the same clue, the error has several causes.

Every limit, with or without an error to know it by, is in docs/limits.md.
"""

import re
from dataclasses import dataclass

from fsdp_compat.tools.why.clue import Clue

INSPECT = "python -m fsdp_compat inspect PATH"


@dataclass(frozen=True, kw_only=True)
class Limit:
    id: str
    signatures: tuple[str | Clue, ...]
    cause: str
    way_out: str

    @property
    def clues(self) -> list[Clue]:
        return [Clue(one) if isinstance(one, str) else one for one in self.signatures]


def _is_a_ranks_share(found: re.Match[str]) -> bool:
    """A vocabulary that has grown by a few tokens is no such share."""
    saved, whole = int(found["saved"]), int(found["whole"])
    return saved > 0 and whole > saved and round(whole / saved) > 1 and saved == -(-whole // round(whole / saved))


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

OTHER_SHARDING = Limit(
    id="other-sharding",
    signatures=(
        r"'weight' must be 2-D",
        r"weight should have at least three dimensions",
        r"out of bounds for storage of size 0",
        r"its data is not allocated yet",
    ),
    cause="Other engines that shard weights, such as DeepSpeed's ZeRO-3 and ColossalAI, give this error too.",
    way_out="No patch helps there. Let the engine prepare every model, and use weights only inside its forward.",
)

NOT_ONLY_FSDP = Limit(
    id="not-only-fsdp",
    # It also goes with any patch that only the traceback points to.
    signatures=(r"Attempted to access the data pointer on an invalid python storage",),
    cause="This error also occurs in jobs without FSDP.",
    way_out="`python -m fsdp_compat verify SCRIPT` runs the job unsharded too. If it fails there, no patch helps.",
)

_RECOVER = (
    f"`{INSPECT}` says what is wrong with the checkpoint. If the weights are still in it, "
    "`python -m fsdp_compat export PATH OUT` recovers the model."
)
_WRAPPER = r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|_flat_param)\b"
_SAVED = r"(?:from checkpoint, the shape in current model is|in the checkpoint and|vs model:) +torch\.Size"
_ROWS = rf"Size\(\[(?P<saved>\d+)(?P<rest>, [\d, ]+)\]\) {_SAVED}\(\[(?P<whole>\d+)(?P=rest)\]\)"
_TORCH_LOAD = r'torch/serialization\.py", line \d+, in _?(legacy_)?load'
_RANKS_FILE = r"(\.distcp|\b(pytorch_model_fsdp|optimizer)_\d+/\.metadata|pytorch_model_fsdp\w*\.bin)\b"

# What a loader says of a save that went wrong.
DAMAGE = (
    Limit(
        id="flat-tensors",
        signatures=(
            rf"Size\(\[\d+\]\) {_SAVED}\(\[\d+, ",
            rf"Size\(\[0(, \d+)*\]\) {_SAVED}",
            r"Trying to set a tensor of shape torch\.Size\(\[\d+\]\) in .*which has shape torch\.Size\(\[\d+, ",
            r"Trying to set a tensor of shape torch\.Size\(\[0\]\)",
            r"Size mismatch between saved torch\.Size\(\[\d+\]\) and current: torch\.Size\(\[\d+, ",
            r"expected shape torch\.Size\(\[\d+, [\d, ]+\]\), but got torch\.Size\(\[\d+\]\)",
        ),
        cause="The file holds flat or empty tensors: the model was saved while FSDP, or ZeRO-3, had it sharded.",
        way_out=_RECOVER,
    ),
    Limit(
        id="one-ranks-shards",
        signatures=(
            Clue(rf"embed_tokens\.weight.*{_ROWS}", check=_is_a_ranks_share),
            Clue(_ROWS, needs_fsdp=True, check=_is_a_ranks_share),
            r"Unsupported global: GLOBAL torch\.distributed\.[\w.]*(DTensor|DeviceMesh|ShardedTensor)",
            r"must be imported to load DTensors",
            r"init_process_group\W* before loading ShardedTensor",
            r"(rank|world size) at save time was \d+, but at load time",
        ),
        cause="The file seems to hold one rank's part of each tensor.",
        way_out=_RECOVER,
    ),
    Limit(
        id="truncated-file",
        signatures=(
            r"Error while deserializing header: (\w*Header\w*|MetadataIncompleteBuffer|header too|invalid header"
            r"|incomplete metadata|invalid JSON)",
            r"PytorchStreamReader failed reading zip archive",
            Clue(r"EOFError|pickle data was truncated|is not in the zipfile format", frames=(_TORCH_LOAD,)),
            Clue(r"OSError: \[Errno 22\] Invalid argument", frames=(r"PyTorchFileReader\(",)),
        ),
        cause="The file is cut short, empty or in another format, as after a killed save or a broken download.",
        way_out=f"If it is a download, fetch it again. Otherwise {_RECOVER}",
    ),
    Limit(
        id="missing-file",
        signatures=(
            rf"No such file or directory: .*{_RANKS_FILE}",
            r"No such file or directory: .*checkpoint-\d+/(trainer_state|optimizer|scheduler|model|pytorch_model)",
            r"no file named .*found in directory \S*checkpoint-\d+",
            Clue(r"no file named .*found in directory|Can't find a valid checkpoint at", needs_fsdp=True),
            Clue(r"No such file or directory: .*(\.safetensors|\.metadata|optimizer\w*\.(bin|pt))", needs_fsdp=True),
        ),
        cause="The folder lacks a file: the save did not finish, wrote nothing, or wrote shards in place of a model.",
        way_out=f"Check the path. {_RECOVER}",
    ),
    Limit(
        id="wrapper-in-keys",
        signatures=(
            rf"Unexpected key\(s\) in state_dict: .*{_WRAPPER}",
            rf"keys that are not used by the model:\s+\S*{_WRAPPER}",
            rf"were not used when initializing .*{_WRAPPER}",
            rf"{_WRAPPER}\S* +\| UNEXPECTED",
        ),
        cause="The keys have a prefix from FSDP, activation checkpointing or torch.compile, so they fit no weight.",
        way_out=_RECOVER,
    ),
    Limit(
        id="empty-adapter",
        signatures=(r"Found missing adapter keys",),
        cause="The adapter's file is empty, or its keys do not fit this model. Those weights keep their first values.",
        way_out=f"Check that the base model has the class that was trained. {_RECOVER}",
    ),
    Limit(
        id="missing-optimizer-state",
        signatures=(
            r"Missing optimizer state for parameter",
            r"Missing key in checkpoint state_dict: optim",
            Clue(r"loaded state dict (has a different number of|contains a) parameter group", needs_fsdp=True),
        ),
        cause="The checkpoint lacks optimizer state that this run needs, or is of another optimizer.",
        way_out=_RECOVER,
    ),
)

LIMITS = (
    REFUSAL,
    OTHER_ENGINE,
    OTHER_SHARDING,
    NOT_ONLY_FSDP,
    *DAMAGE,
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
            r"op\.preamble\.length",
        ),
        cause="Some rank took another path, was slow or died, or the link between the cards is faulty.",
        way_out="Look for an earlier error on another rank. Otherwise run the job with the import and "
        "FSDP_COMPAT_GUARD=1, which names the ranks and the module.",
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
            r"Output 0 of View(Backward0)? is a view and its base or another view of its base has been modified",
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
        signatures=(
            r"Must flatten tensors with uniform",
            r"FlatParameter` requires uniform",
            r"FSDP expects uniform original parameter dtype",
        ),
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
            r"Size mismatch between saved torch\.Size\(\[\d+, [\d, ]+\]\) and current: torch\.Size\(\[\d+\]\)",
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
