"""Under FSDP1, Seq2SeqTrainer calls `generate` inside `summon_full_params`.

That gathers the whole model in full precision on every rank, and on stock torch it then overwrites the weights. Under
either FSDP it also asks for `synced_gpus`, which is not enough for Whisper. This patch runs the step as a plain
`generate` runs, with only the units in use gathered. Delete it when Seq2SeqTrainer just calls `generate`.
"""

from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.gathering import generation
from fsdp_compat.fsdp.units import is_fsdp1


def prediction_step(
    original: Original, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    generates = trainer.args.predict_with_generate and not prediction_loss_only
    if not generates or not generation.on_ranks_and_sharded(trainer.model):
        return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    say = announce if is_fsdp1(trainer.model) and trainer.model.sharding_strategy.name != "NO_SHARD" else note
    say(PATCH.id, "predict_with_generate gathers only the units in use, and overwrites no weight")
    options = {name: value for name, value in kwargs.items() if name != "ignore_keys"}
    # On copies, summon_full_params finds nothing to gather or to write back.
    with generation.generating(trainer.model, options or getattr(trainer, "_gen_kwargs", {})):
        return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


PATCH = Patch(
    id="predict-with-generate",
    fixes="Seq2SeqTrainer's predict_with_generate neither gathers nor overwrites the whole model",
    symptom="After one evaluation with predict_with_generate the model outputs blanks, or it runs out of memory there",
    needs=("sharded-generate",),
    after=("generate-synced-gpus",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range()},
    collective="in each prediction step, an all-reduce of a few integers before each gather",
    targets=(Wrap("transformers.trainer_seq2seq", "Seq2SeqTrainer.prediction_step", prediction_step),),
    upstream="https://github.com/huggingface/transformers/issues/21667",
)
