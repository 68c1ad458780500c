"""`generate` calls the model's parts and never the FSDP root's forward, so the root's own weights stay sharded.

FSDP also needs every rank to call the same layers equally often. `synced_gpus` sees to that only in the token loop, is
off for Whisper, and runs a finished rank past the end of its cache and positions. This patch gathers each unit when
some rank calls it, and has finished ranks serve their shards. Delete it when transformers and FSDP do both themselves.
"""

import functools
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit import owners
from fsdp_compat.toolkit.lending import generation


def generate(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not generation.on_ranks_and_sharded(model):
        return original(model, *args, **kwargs)
    note(PATCH.id, "generate gathers the root and each unit in use")
    return generation.generate_on_loan(functools.partial(_in_step_if_needed, original, model), model, args, kwargs)


def _in_step_if_needed(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    loan = generation.open_loan_of(model)
    if loan and loan.wants_lockstep:
        kwargs["synced_gpus"] = True
    return original(model, *args, **kwargs)


def has_unfinished(
    original: Original, model: Any, this_peer_finished: Any, synced_gpus: Any, *args: Any, **kwargs: Any
) -> Any:
    if synced_gpus and (loan := generation.open_loan_of(model)) and loan.apart:
        synced_gpus = False  # a finished rank leaves the loop, and serves the others from the loan
    return original(model, this_peer_finished, synced_gpus, *args, **kwargs)


def _adopt(unit: Any) -> None:
    owners.record_owner(unit)
    for module in owners.own_modules(unit):
        generation.cover_own_generate(module, PATCH.id)


def init_fsdp1(original: Original, unit: Any, *args: Any, **kwargs: Any) -> None:
    original(unit, *args, **kwargs)
    _adopt(unit)


def init_fsdp2(original: Original, state: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
    original(state, modules, *args, **kwargs)
    if type(state).__name__ == "FSDPState":  # `replicate` has a subclass, and shards nothing
        for module in modules if isinstance(modules, tuple) else [modules]:
            _adopt(module)


def register_forward_method(original: Original, module: Any, method_name: str) -> None:
    original(module, method_name)
    if method_name == "generate" and "generate" in vars(module):  # torch's stand-in must run inside the loan
        generation.cover_own_generate(module, PATCH.id)


_FSDP2 = {"torch": Range("2.4")}
PATCH = Patch(
    id="sharded-generate",
    fixes="model.generate works on a sharded model and returns one process's tokens",
    symptom='In generate: "\'weight\' must be 2-D", "got mixed torch.Tensor and DTensor", or a hang when ranks stop '
    "at different lengths",
    signatures=(
        r"'weight' must be 2-D",
        r"got mixed torch\.Tensor and DTensor",
        r"setStorage: sizes .* out of bounds for storage of size 0",
        r"its data is not allocated yet",
    ),
    needs=("stale-after-eval",),
    harm=Harm.CRASH,
    affects={"torch": Range(), "transformers": Range()},
    collective="in generate, an all-reduce of a few integers before each gather, unless synced_gpus is given",
    targets=(
        Wrap("transformers.generation.utils", "GenerationMixin.generate", generate),
        Wrap("transformers.generation.utils", "GenerationMixin._has_unfinished_sequences", has_unfinished),
        Wrap("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__", init_fsdp1),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState.init", init_fsdp2, when=_FSDP2),
        Wrap(
            ("torch.distributed.fsdp._fully_shard._fully_shard", "torch.distributed._composable.fsdp.fully_shard"),
            "register_fsdp_forward_method",
            register_forward_method,
            when=_FSDP2,
        ),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/100069",
)
