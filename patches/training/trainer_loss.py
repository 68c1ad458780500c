"""The loss that Trainer computes, and the token count that it divides it by."""

import contextlib
import functools
import inspect
import sys
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.dispatch import Demand
from fsdp_compat.engine.library_types import Accelerator, Module, Tensor, Trainer
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.precision import casts
from fsdp_compat.features.training.token_counts import (
    has_sharded_model,
    input_dtype,
    keeps_rows_whole,
    loss_factor,
    multiplies_by_ranks,
    tensor_ranks,
    watched,
)
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import precision_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME
from fsdp_compat.fsdp.tensors import reductions_in
from fsdp_compat.fsdp.units import is_fsdp2, uncompiled
from fsdp_compat.ranks.agreement import from_every_rank

_SHIFTED = "_fsdp_compat_labels_are_shifted"


def smoothed_loss(original: Original, trainer: Trainer, model: Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.label_smoother is None:
        return original(trainer, model, inputs, *args, **kwargs)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    top = uncompiled(model)
    with contextlib.ExitStack() as stack:
        for renamed in filter(is_fsdp2, {top, top.get_base_model() if hasattr(top, "get_base_model") else top}):
            name = type(renamed).__name__.removeprefix("FSDP")
            if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and not are_shifted(trainer, inputs):
                announce(
                    LABEL_SMOOTHING.id,
                    "label smoothing shifts the labels, as without FSDP2; remove any shift of your own",
                )
                stack.enter_context(overriding(renamed, {"_get_name": functools.partial(str, name)}))
        return original(trainer, model, inputs, *args, **kwargs)


def are_shifted(trainer: Trainer, inputs: Any) -> bool:
    """Is each label the next token, and not the present one? The first batch that shows either settles it."""
    tokens, labels = inputs.get("input_ids"), inputs.get("labels")
    if _SHIFTED not in vars(trainer) and tokens is not None and labels is not None and tokens.shape == labels.shape:
        ignored = labels == getattr(trainer.label_smoother, "ignore_index", -100)
        are_present = bool((ignored | (labels == tokens)).all())
        is_next = ignored[..., :-1] | (labels[..., :-1] == tokens[..., 1:])
        if not (are_present and is_next.all()):
            are_next = bool((is_next | ignored[..., 1:]).all())  # padding may stand where the last label's token would
            marks.mark(LABEL_SMOOTHING.id, trainer, _SHIFTED, are_next and not are_present)
    return vars(trainer).get(_SHIFTED, False)


LABEL_SMOOTHING = Patch(
    id="label-smoothing",
    fixes="with label_smoothing_factor under FSDP2, a causal model still learns the next token",
    symptom="With label smoothing under FSDP2 the loss falls fast, and the model only repeats its last token",
    needs=("loss-times-ranks",),
    cause="""
        Trainer's label smoothing shifts the labels only if it finds the model's class name among the causal models.
        `fully_shard` renames the class, so a language model is trained to repeat its input and the loss falls nicely.
        This patch shows Trainer the name that the model had, unless the script has shifted the labels itself. Delete
        it when Trainer looks through FSDP2's class.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(), "torch": Range("2.4")},
    targets=(Wrap("transformers.trainer", "Trainer.compute_loss", smoothed_loss),),
)


_JUDGED, _LOSSES, _STAND_INS = "_fsdp_compat_judged", "_fsdp_compat_losses", "_fsdp_compat_stand_ins"
COUNT = "num_items_in_batch"


def count_items(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """A loss follows. An evaluation's has no graph, so one that comes first settles nothing for training."""
    own = vars(trainer)
    model, was_in_training, accepted = own.get(_JUDGED, (None, False, None))
    is_known = model == id(trainer.model)
    if (not is_known or trainer.is_in_train > was_in_training) and has_sharded_model(trainer):
        if is_known:
            trainer.model_accepts_loss_kwargs = accepted
        judged = id(trainer.model), trainer.is_in_train, trainer.model_accepts_loss_kwargs
        marks.mark(TIMES_RANKS.id, trainer, _JUDGED, judged)
        marks.on_undo(TIMES_RANKS.id, trainer, stop_watching)
        if multiplies_by_ranks(trainer) and relies_on_the_model(trainer):
            stand_ins = own.setdefault(_STAND_INS, contextlib.ExitStack())
            stand_ins.close()
            name = "training_step" if trainer.is_in_train else "compute_loss"  # an override may read the count too
            first = functools.partial(first_call, trainer, name, getattr(trainer, name))
            stand_ins.enter_context(overriding(trainer, {name: first}))
    return original(trainer, *args, **kwargs)


def stop_watching(trainer: Trainer) -> None:
    vars(trainer).pop(_STAND_INS, contextlib.ExitStack()).close()


def first_call(trainer: Trainer, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name == "training_step" and len(args) == 3:
        kwargs[COUNT], args = args[-1], args[:-1]
    if kwargs.get(COUNT) is None:  # there is nothing to watch yet
        return method(*args, **kwargs)
    (stand_ins := vars(trainer)[_STAND_INS]).close()
    reads: list[str] = []
    kwargs[COUNT] = watched(kwargs[COUNT], trainer.args.device, reads)
    with stand_ins:
        stand_ins.enter_context(overriding(trainer, {"compute_loss": functools.partial(first_loss, trainer, reads)}))
        if name == "training_step":
            return method(*args, kwargs.pop(COUNT), **kwargs)
        return trainer.compute_loss(*args, **kwargs)


def first_loss(trainer: Trainer, reads: list[str], /, *args: Any, **kwargs: Any) -> Any:
    own = vars(trainer)
    own[_STAND_INS].close()
    multiplied: list[Any] = []
    own[_LOSSES] = multiplied, reads
    try:
        result = trainer.compute_loss(*args, **kwargs)
    finally:
        del own[_LOSSES]
    loss, *rest = result if isinstance(result, tuple) else (result,)
    ranks = loss_factor(trainer)
    weights = None if reads or not are_means(trainer, multiplied) else weights_in(loss, multiplied)
    is_needed = weights is None
    # An override that returns Trainer's loss over the number of ranks has taken the factor out itself.
    is_undone = not is_needed and bool(((loss * ranks - sum(multiplied)).abs() <= 1e-6 * loss.abs() * ranks).all())
    votes = from_every_rank((is_needed, is_undone))
    if any(needed for needed, _ in votes) or all(undone for _, undone in votes):
        return result
    announce(
        TIMES_RANKS.id,
        "the model's loss ignores num_items_in_batch, so it is not multiplied by the number of ranks; if you have "
        "divided the learning rate or a loss weight by that number, remove the division",
    )
    trainer.model_accepts_loss_kwargs = False
    loss = loss - sum(weight * each for weight, each in zip(weights or (), multiplied, strict=True)) * (1 - 1 / ranks)
    return (loss, *rest) if rest else loss


def compute_loss(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    count = kwargs.get(COUNT, args[3] if len(args) > 3 else None)
    if _LOSSES not in vars(trainer) or count is None:
        return original(trainer, *args, **kwargs)
    multiplied, reads = vars(trainer)[_LOSSES]
    if not reads:  # an override may have counted for itself
        args, kwargs[COUNT] = args[:3], watched(count, trainer.args.device, reads)
    result = original(trainer, *args, **kwargs)
    loss, *rest = result if isinstance(result, tuple) else (result,)
    # Copies, since FSDP has a hook on the model's own tensor and an override may edit its loss in place.
    multiplied.append(loss := loss.clone())
    return (loss.clone(), *rest) if rest else loss.clone()


def are_means(trainer: Trainer, losses: list[Tensor]) -> bool:
    """A sum needs the factor, and so may a loss of the user's that does not show what it is."""
    from fsdp_compat.fsdp.user_hooks import has_own_forward

    terms = set().union(*map(reductions_in, losses))
    return terms == {"mean"} if has_own_forward(trainer.model) else bool(terms - {"sum"})


def weights_in(loss: Tensor, multiplied: list[Tensor]) -> list[Any] | None:
    """Find the weight that an override gave each of Trainer's losses. It is None if they are not known to count."""
    import torch

    if not all(each.requires_grad for each in (loss, *multiplied)):
        return [1.0] * len(multiplied) if bool(((loss - sum(multiplied)).abs() <= 1e-6 * loss.abs()).all()) else None
    weights = torch.autograd.grad(loss.sum(), multiplied, retain_graph=True, materialize_grads=True)
    return list(weights) if any(weight.any() for weight in weights) else None


def relies_on_the_model(trainer: Trainer) -> bool:
    if not trainer.model_accepts_loss_kwargs or trainer.compute_loss_func:
        return False
    smoother = trainer.label_smoother
    return smoother is None or "num_items_in_batch" not in inspect.signature(smoother).parameters


TIMES_RANKS = Patch(
    id="loss-times-ranks",
    fixes="Trainer does not multiply a loss that is already a mean by the number of ranks",
    symptom="The loss and grad_norm of T5 or BERT under Trainer grow with the number of GPUs",
    after=("label-smoothing", "tensor-parallel-loss"),
    cause="""
        Trainer takes `**kwargs` in `forward` to mean that the loss is divided by `num_items_in_batch`. That count
        covers all ranks, so Trainer multiplies the loss by their number. T5, BERT and many others ignore the count
        and return a mean, which is then too large by that factor. The patch watches whether anything reads the count
        in the first loss, and if not, tells Trainer so. Delete it when Trainer no longer guesses.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.46.0")},
    upstream="https://github.com/huggingface/transformers/pull/41006",
    collective="one exchange of two flags, at the first loss",
    targets=(
        Wrap("transformers.trainer", "Trainer.compute_loss", compute_loss),
        Wrap("transformers.trainer", "Trainer.get_batch_samples", count_items),
        Wrap("transformers.trainer", "Trainer._get_num_items_in_batch", count_items, optional=True),
    ),
)


def loss_with_router(
    original: Original,
    trainer: Trainer,
    model: Module,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    multiplies = num_items_in_batch is not None and multiplies_by_ranks(trainer)
    if not (multiplies and adds_router_loss(trainer, inputs) and keeps_rows_whole(trainer)):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    announce(
        ROUTER_LOSS.id,
        "the router loss is not multiplied by the number of ranks; if you have divided router_aux_loss_coef by that "
        "number, remove the division",
    )
    mean_count = num_items_in_batch / loss_factor(trainer)
    is_cast = trainer.accelerator.mixed_precision != "no" or input_dtype(trainer)
    if is_cast and not is_fp32(num_items_in_batch):  # token-count-precision spares only a count that comes as a float
        mean_count = float(mean_count)
    with overriding(trainer.args, {"average_tokens_across_devices": False}):
        return original(trainer, model, inputs, return_outputs, mean_count)


def adds_router_loss(trainer: Trainer, inputs: Any) -> bool:
    if trainer.compute_loss_func or trainer.label_smoother:
        return False
    config = getattr(trainer.model, "config", None)
    configs = (config, getattr(config, "text_config", None))
    if any(getattr(each, "router_aux_loss_coef", None) == 0 for each in configs):
        return False
    asked = inputs.get("output_router_logits")
    return any(getattr(each, "output_router_logits", False) for each in configs) if asked is None else bool(asked)


ROUTER_LOSS = Patch(
    id="router-loss-times-ranks",
    fixes="Trainer does not multiply a mixture of experts' router loss by the number of ranks",
    symptom="With output_router_logits=True, the loss under Trainer grows with the number of GPUs",
    needs=("recorded-outputs",),
    after=("loss-times-ranks", "tensor-parallel-loss"),
    cause="""
        Trainer gives the model the token count of all ranks, and multiplies the loss by their number to make up for
        it. A mixture of experts adds its router loss after the division, so that term ends up too heavy by the number
        of ranks. For such a model the patch passes the mean count of a rank instead, and nothing needs multiplying.
        Delete it when Trainer does the same.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.46.0")},
    upstream="https://github.com/huggingface/transformers/issues/48690",
    targets=(Wrap("transformers.trainer", "Trainer.compute_loss", loss_with_router),),
)


PASSES_FLOAT_COUNTS = Demand()


def notice_count(original: Original, trainer: Trainer, batch_samples: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    count = original(trainer, batch_samples, *args, **kwargs)
    dtype = input_dtype(trainer)
    if dtype in (None, torch.float32) or not is_fp32(count):
        return count
    PASSES_FLOAT_COUNTS.turn_on()
    # Reading the count would wait for the device. The labels' sizes say whether it can be too large for the dtype.
    most = sum(batch["labels"].numel() for batch in batch_samples if "labels" in batch) * trainer.args.world_size
    if most > 2 / torch.finfo(dtype).eps or not keeps_rows_whole(trainer):  # parts of a row count as fractions
        announce(TOKEN_COUNT.id, "mixed precision does not round the token count that divides the loss")
    return count


def is_fp32(count: Any) -> bool:
    import torch

    return torch.is_tensor(count) and count.dtype is torch.float32


def cast_fsdp1_inputs(original: Original, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    cast_args, cast_kwargs = original(dtype, *args, **kwargs)
    if is_fp32(kwargs.get(COUNT)):
        cast_kwargs[COUNT] = kwargs[COUNT].clone()  # as after the cast, an edit in the model does not reach Trainer
    return cast_args, cast_kwargs


class SparedCount(Handler):
    fsdp = 2

    @classmethod
    def start(cls, model: ShardedModel) -> "SparedCount | None":
        return cls(model) if "transformers.trainer" in sys.modules and precision_of(model.root).param_dtype else None

    def inputs_ready(self, args: Any, kwargs: Any) -> None:
        if PASSES_FLOAT_COUNTS.is_on and is_fp32(kwargs.get(COUNT)):
            kwargs[COUNT] = count = kwargs[COUNT].clone()
            casts.spared = {id(count): count}

    def close(self) -> None:
        casts.spared = {}


TOKEN_COUNT = Patch(
    id="token-count-precision",
    fixes="mixed precision does not round the token count that Trainer divides the loss by",
    symptom="With fp16=True under FSDP the loss is 0 for large batches; with bf16=True it is off by up to 0.4%",
    cause="""
        Since transformers 5.23, Trainer hands the model `num_items_in_batch` as a float. FSDP's mixed precision casts
        every float input, so the loss's divisor is rounded to bf16, and in fp16 it is infinite above 65,504 tokens,
        which makes the loss zero. The patch keeps the count out of that cast. Delete it when Trainer does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("5.23.0")},
    targets=(
        Wrap("transformers.trainer", "Trainer._get_num_items_in_batch", notice_count),
        Wrap(FSDP1_RUNTIME, "_cast_forward_inputs", cast_fsdp1_inputs, only_here=True, demand=PASSES_FLOAT_COUNTS),
        casts.FSDP2_CAST,
        *events.each_model(SparedCount),
    ),
)


HAS_TENSOR_RANKS = Demand()
NOT_MULTIPLIED = (
    "the loss is not multiplied by the number of tensor-parallel ranks; if you have divided the learning rate or the "
    "loss by that number, remove the division"
)


def make_accelerator(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> None:
    original(accelerator, *args, **kwargs)
    if getattr(getattr(accelerator, "parallelism_config", None), "tp_size", 1) > 1:
        HAS_TENSOR_RANKS.turn_on()


def shares_batches(trainer: Trainer) -> bool:
    """Does Trainer divide a loss by a count, and do tensor-parallel ranks share its batches?"""
    uses_count = bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
    return uses_count and tensor_ranks(trainer) > 1 and keeps_rows_whole(trainer)


def count_undivided(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if multiplies_by_ranks(trainer) or not shares_batches(trainer):
        return original(trainer, *args, **kwargs)
    announce(TENSOR_PARALLEL_LOSS.id, NOT_MULTIPLIED)
    with (
        overriding(trainer.accelerator.parallelism_config, {"tp_size": 1}),
        overriding(trainer, {"get_tp_size": lambda: 1}),
    ):
        return original(trainer, *args, **kwargs)


def loss_times_data_ranks(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """The count is right here, and a loss of the user's own may rely on it."""
    result = original(trainer, *args, **kwargs)
    has_count = kwargs.get(COUNT, args[3] if len(args) > 3 else None) is not None
    if not (has_count and multiplies_by_ranks(trainer) and shares_batches(trainer)):
        return result
    announce(TENSOR_PARALLEL_LOSS.id, NOT_MULTIPLIED)
    loss, *rest = result if isinstance(result, tuple) else (result,)
    loss = loss / tensor_ranks(trainer)
    return (loss, *rest) if rest else loss


TENSOR_PARALLEL_LOSS = Patch(
    id="tensor-parallel-loss",
    fixes="under FSDP with tensor parallelism, Trainer's loss is one process's",
    symptom="The loss and grad_norm under Trainer are tp_size times too large",
    cause="""
        Trainer divides its token count by the number of tensor-parallel ranks, since they share a batch. That is
        right only if the count was summed over them and the loss's factor leaves them out too. Before transformers
        5.10 the factor does not, so this patch takes them out of it. With `average_tokens_across_devices=False` nothing
        was summed, so it leaves the count undivided. Delete it when Trainer divides only a count that it has summed.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.56.0")},
    upstream="https://github.com/huggingface/transformers/pull/45994",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.__init__", make_accelerator),
        Wrap(
            "transformers.trainer",
            "Trainer.compute_loss",
            loss_times_data_ranks,
            when={"transformers": Range(fixed="5.10.0")},
            demand=HAS_TENSOR_RANKS,
        ),
        Wrap(
            "transformers.trainer",
            "Trainer.get_batch_samples",
            count_undivided,
            when={"transformers": Range(fixed="4.57.0")},
            demand=HAS_TENSOR_RANKS,
        ),
        Wrap(
            "transformers.trainer",
            "Trainer._get_num_items_in_batch",
            count_undivided,
            when={"transformers": Range("4.57.0")},
            demand=HAS_TENSOR_RANKS,
        ),
    ),
)
