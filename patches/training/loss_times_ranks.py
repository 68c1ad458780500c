"""Trainer takes `**kwargs` in `forward` to mean that the loss is divided by `num_items_in_batch`.

That count covers all ranks, so Trainer multiplies the loss by their number. T5, BERT and many others ignore the count
and return a mean, which is then too large by that factor. The patch watches whether the first loss reads the count, and
if not, tells Trainer so. Delete it when Trainer no longer guesses.
"""

import inspect
import weakref
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.ranks import from_every_rank
from fsdp_compat.toolkit.token_counts import plainly_reads_the_count
from fsdp_compat.toolkit.units import is_sharded

_watched: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # trainer -> id of its model
_MOVES = {"to", "detach", "contiguous", "clone"}
_LOOKS = {"__get__", "__hash__", "is_floating_point", "is_complex", "size", "dim", "numel", "stride", "record_stream"}


def compute_loss(
    original: Original,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    if num_items_in_batch is None or _watched.get(trainer) == id(model):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    _watched[trainer] = id(model)
    if not (relies_on_the_model(trainer) and is_sharded(model)):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    # Watching costs a compiled model one more compilation, so the usual case is settled from the source.
    if trainer.label_smoother is None and plainly_reads_the_count(trainer.model):
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    count, reads = watched(num_items_in_batch, trainer.args.device)

    def judge(*_: Any) -> None:  # runs before Trainer scales the loss
        if not any(from_every_rank(bool(reads))):
            note(PATCH.id, "the model's loss ignores num_items_in_batch, so Trainer treats it as a mean")
            trainer.model_accepts_loss_kwargs = False

    with model.register_forward_hook(judge):
        return original(trainer, model, inputs, return_outputs, count)


def relies_on_the_model(trainer: Any) -> bool:
    if not trainer.model_accepts_loss_kwargs or trainer.compute_loss_func:
        return False
    smoother = trainer.label_smoother
    return smoother is None or "num_items_in_batch" not in inspect.signature(smoother).parameters


def watched(count: Any, device: Any) -> tuple[Any, list[str]]:
    """The count as a tensor, and a list that will receive each operation that reads its value."""
    import torch

    reads: list[str] = []

    @torch.compiler.disable
    def run(function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        # torch.compile examines its inputs in many ways, and then runs whatever the model does with this one.
        if name not in _MOVES | _LOOKS and torch._guards.CompileContext.try_get() is None:
            reads.append(name)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(Count) if name in _MOVES else result

    class Count(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(function, args, kwargs)

    return torch.as_tensor(count, device=device).as_subclass(Count), reads


PATCH = Patch(
    id="loss-times-ranks",
    fixes="Trainer does not multiply a loss that is already a mean by the number of ranks",
    symptom="The loss and grad_norm of T5 or BERT under Trainer grow with the number of GPUs",
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.46.0")},
    collective="one exchange of a flag, at the first loss of a model that may ignore the count",
    targets=(Wrap("transformers.trainer", "Trainer.compute_loss", compute_loss),),
)
