"""Trainer takes `**kwargs` in `forward` to mean that the loss is divided by `num_items_in_batch`.

That count covers all ranks, so Trainer multiplies the loss by their number. T5, BERT and many others ignore the count
and return a mean, which is then too large by that factor. The patch watches whether anything reads the count in the
first loss, and if not, tells Trainer so. Delete it when Trainer no longer guesses.
"""

import contextlib
import functools
import inspect
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.token_counts import has_sharded_model, multiplies_by_ranks, watched
from fsdp_compat.fsdp.tensors import is_a_sum
from fsdp_compat.ranks.agreement import from_every_rank

_JUDGED, _LOSSES, _STAND_INS = "_fsdp_compat_judged", "_fsdp_compat_losses", "_fsdp_compat_stand_ins"
COUNT = "num_items_in_batch"


def count_items(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A loss follows. An evaluation's has no graph, so one that comes first settles nothing for training."""
    own = vars(trainer)
    model, was_in_training, accepted = own.get(_JUDGED, (None, False, None))
    is_known = model == id(trainer.model)
    if (not is_known or trainer.is_in_train > was_in_training) and has_sharded_model(trainer):
        if is_known:
            trainer.model_accepts_loss_kwargs = accepted
        own[_JUDGED] = id(trainer.model), trainer.is_in_train, trainer.model_accepts_loss_kwargs
        if multiplies_by_ranks(trainer) and relies_on_the_model(trainer):
            stand_ins = own.setdefault(_STAND_INS, contextlib.ExitStack())
            stand_ins.close()
            name = "training_step" if trainer.is_in_train else "compute_loss"  # an override may read the count too
            first = functools.partial(first_call, trainer, name, getattr(trainer, name))
            stand_ins.enter_context(overriding(trainer, {name: first}))
    return original(trainer, *args, **kwargs)


def first_call(trainer: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name == "training_step" and len(args) == 3:
        kwargs[COUNT], args = args[-1], args[:-1]
    if kwargs.get(COUNT) is None:  # there is nothing to watch yet
        return method(*args, **kwargs)
    (stand_ins := vars(trainer)[_STAND_INS]).close()
    kwargs[COUNT], reads = watched(kwargs[COUNT], trainer.args.device)
    with stand_ins:
        stand_ins.enter_context(overriding(trainer, {"compute_loss": functools.partial(first_loss, trainer, reads)}))
        if name == "training_step":
            return method(*args, kwargs.pop(COUNT), **kwargs)
        return trainer.compute_loss(*args, **kwargs)


def first_loss(trainer: Any, reads: list[str], /, *args: Any, **kwargs: Any) -> Any:
    own = vars(trainer)
    own[_STAND_INS].close()
    multiplied: list[Any] = own.setdefault(_LOSSES, [])
    try:
        result = trainer.compute_loss(*args, **kwargs)
    finally:
        del own[_LOSSES]
    loss, *rest = result if isinstance(result, tuple) else (result,)
    ranks = trainer.args.world_size
    is_read = bool(reads) or all(map(is_a_sum, multiplied))  # a sum needs the factor too
    # An override that returns Trainer's loss over the number of ranks has taken the factor out itself.
    is_undone = not is_read and bool(((loss * ranks - sum(multiplied)).abs() <= 1e-6 * loss.abs() * ranks).all())
    votes = from_every_rank((is_read, is_undone))
    if any(read for read, _ in votes) or all(undone for _, undone in votes):
        return result
    announce(
        PATCH.id,
        "the model's loss ignores num_items_in_batch, so it is not multiplied by the number of ranks; if you have "
        "divided the learning rate or a loss weight by that number, remove the division",
    )
    trainer.model_accepts_loss_kwargs = False
    loss = without_factor(loss, multiplied, ranks)
    return (loss, *rest) if rest else loss


def compute_loss(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if _LOSSES not in vars(trainer) or kwargs.get("num_items_in_batch", args[3] if len(args) > 3 else None) is None:
        return result
    loss, *rest = result if isinstance(result, tuple) else (result,)
    # Copies, since FSDP has a hook on the model's own tensor and an override may edit its loss in place.
    vars(trainer)[_LOSSES].append(loss := loss.clone())
    return (loss.clone(), *rest) if rest else loss.clone()


def without_factor(loss: Any, multiplied: list[Any], ranks: int) -> Any:
    """Take the factor out of each of Trainer's losses, with the weight that an override gave that loss."""
    import torch

    weights = [1.0] * len(multiplied)
    if all(each.requires_grad for each in (loss, *multiplied)):
        weights = torch.autograd.grad(loss.sum(), multiplied, retain_graph=True, materialize_grads=True)
    return loss - sum(weight * each for weight, each in zip(weights, multiplied, strict=True)) * (1 - 1 / ranks)


def relies_on_the_model(trainer: Any) -> bool:
    if not trainer.model_accepts_loss_kwargs or trainer.compute_loss_func:
        return False
    smoother = trainer.label_smoother
    return smoother is None or "num_items_in_batch" not in inspect.signature(smoother).parameters


PATCH = Patch(
    id="loss-times-ranks",
    fixes="Trainer does not multiply a loss that is already a mean by the number of ranks",
    symptom="The loss and grad_norm of T5 or BERT under Trainer grow with the number of GPUs",
    after=("label-smoothing",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.46.0")},
    collective="one exchange of two flags, at the first loss",
    targets=(
        Wrap("transformers.trainer", "Trainer.compute_loss", compute_loss),
        Wrap("transformers.trainer", "Trainer.get_batch_samples", count_items),
        Wrap("transformers.trainer", "Trainer._get_num_items_in_batch", count_items, optional=True),
    ),
)
