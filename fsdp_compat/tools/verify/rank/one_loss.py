"""Gives Trainer in the unsharded run the loss that one process would have, with no help from the patches.

On several ranks Trainer multiplies the loss by their number. That is right only for a loss that adds up over the batch,
which a few extra passes over the first batch show.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept, overriding
from fsdp_compat.engine.record import Original
from fsdp_compat.tools.verify.rank.watcher import Watcher

_COUNT = "num_items_in_batch"


def enable(watcher: Watcher) -> None:
    own_losses: list[float] = []  # what Trainer's own method has returned, below any override

    def base_loss(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        own_losses[:] = [result.item()] if torch.is_tensor(result) and result.numel() == 1 else []
        return result

    def first_loss(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (count := kwargs.get(_COUNT)) is not None:
            del trainer.compute_loss
            with watcher.unwatched():
                is_mean = _settle(trainer, functools.partial(_trial, trainer, model), inputs, count, own_losses)
            kwargs[_COUNT] = None if is_mean else count
            return trainer.compute_loss(model, inputs, *args, **kwargs)
        return type(trainer).compute_loss(trainer, model, inputs, *args, **kwargs)

    def init(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if getattr(trainer.args, "average_tokens_across_devices", False) and _relies_on_the_model(trainer):
            trainer.compute_loss = functools.partial(first_loss, trainer)

    intercept(tf.Trainer, "compute_loss", base_loss)
    intercept(tf.Trainer, "__init__", init)


def _relies_on_the_model(trainer: Any) -> bool:
    return bool(trainer.model_accepts_loss_kwargs) and not trainer.compute_loss_func


def _settle(trainer: Any, loss: Callable[..., float], inputs: Any, count: Any, own_losses: list[float]) -> bool:
    """Arranges the trainer's later losses. True if they are means that ignore the count."""
    own_losses.clear()
    on_ranks = loss(inputs, count)
    with _unmultiplied(trainer):
        alone, unaltered = loss(inputs, count), own_losses[:]
        if _are_near(on_ranks, alone) or any(_are_near(on_ranks, own) for own in unaltered):
            return False  # there is no factor, or the script takes it out
        if not _are_near(loss(inputs, 2 * count), alone):
            trainer.compute_loss = functools.partial(_with_one_ranks_count, trainer)
            return False
        with contextlib.suppress(Exception):  # not every batch can be doubled
            twice = {name: torch.cat([v, v]) if torch.is_tensor(v) and v.ndim else v for name, v in inputs.items()}
            if abs(loss(twice, count)) > 1.5 * abs(alone):
                return False  # a sum
    trainer.model_accepts_loss_kwargs = False
    return True


def _are_near(one: float, other: float) -> bool:
    return abs(one - other) <= 0.02 * abs(other)


@torch.no_grad()
def _trial(trainer: Any, model: Any, inputs: Any, count: Any) -> float:
    """It leaves the random state and the buffers as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([rig.device()] if rig.has_gpu() else []):
            return trainer.compute_loss(model, dict(inputs), **{_COUNT: count}).float().mean().item()
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


@contextlib.contextmanager
def _unmultiplied(trainer: Any) -> Iterator[None]:
    with overriding(trainer.args, {"average_tokens_across_devices": False}):
        yield


def _with_one_ranks_count(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The mean of the ranks' losses is then one process's, and a term that ignores the count keeps its weight."""
    if kwargs.get(_COUNT) is not None:
        kwargs[_COUNT] = kwargs[_COUNT] / rig.world()
    with _unmultiplied(trainer):
        return type(trainer).compute_loss(trainer, *args, **kwargs)
