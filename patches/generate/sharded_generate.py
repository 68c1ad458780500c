"""`generate` on a sharded model."""

import functools
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.generate import generation, own_generate
from fsdp_compat.features.generate.generation import MAY_STAY
from fsdp_compat.fsdp import events, owners
from fsdp_compat.fsdp.states import UnitState
from fsdp_compat.fsdp.targets import FSDP2, HAS_FSDP2
from fsdp_compat.fsdp.units import is_fsdp1


def generate(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not generation.on_ranks_and_sharded(model):
        return original(model, *args, **kwargs)
    note(GENERATE.id, "generate gathers the root and each unit in use")
    return generation.generate_gathering(functools.partial(_in_step_if_needed, original, model), model, args, kwargs)


def _in_step_if_needed(original: Original, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    gathering = generation.open_gathering_of(model)
    if gathering and gathering.wants_lockstep:
        kwargs["synced_gpus"] = True
    return original(model, *args, **kwargs)


def has_unfinished(
    original: Original, model: Module, this_peer_finished: Any, synced_gpus: Any, *args: Any, **kwargs: Any
) -> Any:
    if synced_gpus and (gathering := generation.open_gathering_of(model)) and gathering.apart:
        synced_gpus = False  # a finished rank leaves the loop, and serves its shards to the others
    return original(model, this_peer_finished, synced_gpus, *args, **kwargs)


def unit_made(unit: Any) -> None:
    for module in owners.own_modules(unit):
        own_generate.cover(module)


def register_forward_method(original: Original, module: Module, method_name: str) -> None:
    if method_name == "generate":
        own_generate.uncover(module)  # torch's stand-in would keep it for good
    original(module, method_name)
    if method_name == "generate" and "generate" in vars(module):  # torch's stand-in must run on the copies
        own_generate.cover(module)


GENERATE = Patch(
    id=own_generate.ID,
    fixes="model.generate works on a sharded model and returns one process's tokens",
    symptom='In generate: "\'weight\' must be 2-D", "got mixed torch.Tensor and DTensor", or a hang when ranks stop '
    "at different lengths",
    needs=("stale-after-eval", "edited-weights"),
    after=("generate-synced-gpus",),
    signatures=("its data is not allocated yet",),
    cause="""
        `generate` calls the model's parts and never the FSDP root's forward, so the root's own weights stay sharded.
        FSDP also needs every rank to call the same layers equally often. `synced_gpus` sees to that only in the token
        loop, is off for Whisper, and runs a finished rank past the end of its cache and positions. This patch gathers
        each unit when some rank calls it, and has finished ranks serve their shards. Delete it when transformers and
        FSDP do both themselves.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range(), "transformers": Range()},
    collective="in generate without synced_gpus, a small all-reduce for each token, and each unit in the first",
    targets=(
        Wrap("transformers.generation.utils", "GenerationMixin.generate", generate),
        Wrap("transformers.generation.utils", "GenerationMixin._has_unfinished_sequences", has_unfinished),
        *events.unit_made(unit_made),
        Wrap(FSDP2, "register_fsdp_forward_method", register_forward_method, when=HAS_FSDP2),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/100069",
)


def state_made(state: UnitState) -> None:
    marks.mark(KEEP_GATHERED.id, state, MAY_STAY)


KEEP_GATHERED = Patch(
    id="gather-for-generate",
    fixes="generate gathers each unit once a call, as far as the memory allows",
    symptom="generate under FSDP is many times slower than on one GPU",
    opt_in=True,
    needs=("sharded-generate",),
    cause="""
        A sharded `generate` gathers every unit again for each token, which takes several times as long as the tokens
        do. With this patch it keeps units gathered for the whole call, as many as fit in half of the free memory on
        every rank. It is opt-in because that memory is then not there for the cache. Delete it when FSDP can keep
        units gathered for a call.
    """,
    kind=Kind.REPAIR,
    harm=Harm.TIME,
    affects={"torch": Range(), "transformers": Range()},
    collective="one all-reduce of a number in each call, in place of most of the gathers",
    targets=events.state_made(state_made),
)


def prediction_step(
    original: Original,
    trainer: Trainer,
    model: Module,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    generates = trainer.args.predict_with_generate and not prediction_loss_only
    if not generates or not generation.on_ranks_and_sharded(trainer.model):
        return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    say = announce if is_fsdp1(trainer.model) and trainer.model.sharding_strategy.name != "NO_SHARD" else note
    say(PREDICT.id, "predict_with_generate gathers only the units in use, and overwrites no weight")
    options = {name: value for name, value in kwargs.items() if name != "ignore_keys"}
    # On copies, summon_full_params finds nothing to gather or to write back.
    with generation.generating(trainer.model, options or getattr(trainer, "_gen_kwargs", {})):
        return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


PREDICT = Patch(
    id="predict-with-generate",
    fixes="Seq2SeqTrainer's predict_with_generate neither gathers nor overwrites the whole model",
    symptom="After one evaluation with predict_with_generate the model outputs blanks, or it runs out of memory there",
    needs=("sharded-generate",),
    after=("generate-synced-gpus",),
    cause="""
        Under FSDP1, Seq2SeqTrainer calls `generate` inside `summon_full_params`. That gathers the whole model in full
        precision on every rank, and on stock torch it then overwrites the weights. Under either FSDP it also asks for
        `synced_gpus`, which is not enough for Whisper. This patch runs the step as a plain `generate` runs, with only
        the units in use gathered. Delete it when Seq2SeqTrainer just calls `generate`.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range()},
    collective="in each prediction step, an all-reduce of a few integers before each gather",
    targets=(Wrap("transformers.trainer_seq2seq", "Seq2SeqTrainer.prediction_step", prediction_step),),
    upstream="https://github.com/huggingface/transformers/issues/21667",
)
