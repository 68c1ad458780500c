"""Has Trainer's evaluation gather each batch once, where several ranks share it. Imports no torch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Trainer
from fsdp_compat.engine.overriding import overriding


def has_own_gather(trainer: Trainer) -> bool:
    """Has the script replaced accelerate's gather? It may then drop the copies itself."""
    gather = getattr(trainer.gather_function, "func", trainer.gather_function)
    return getattr(gather, "__self__", None) is not trainer.accelerator


@contextlib.contextmanager
def each_row_once(trainer: Trainer, dataloader: Any, tensor_ranks: int) -> Iterator[None]:
    """Enter it around one evaluation loop."""
    from accelerate.data_loader import DataLoaderDispatcher

    # With tensor parallelism a dispatcher sends each batch to all the ranks.
    sharing = trainer.args.world_size if isinstance(dataloader, DataLoaderDispatcher) else tensor_ranks
    gather = trainer.gather_function
    trainer.gather_function = ours = functools.partial(_gather_once, trainer.accelerator, gather, sharing)
    try:
        yield
    finally:
        if trainer.gather_function is ours:  # a loop that ends well sets its own
            trainer.gather_function = gather


def _gather_once(accelerator: Accelerator, gather: Callable[[Any], Any], sharing: int, data: Any) -> Any:
    """Take the rows of the first of each `sharing` ranks. The last batch's padding can be cut only after that."""
    from accelerate.utils import recursively_apply

    if getattr(gather, "keywords", {}).get("use_gather_object"):
        return gather([] if accelerator.process_index % sharing else data)
    from_all = accelerator.gather

    def without_copies(rows: Any) -> Any:
        by_rank = rows.unflatten(0, (accelerator.num_processes, len(rows) // accelerator.num_processes))
        return by_rank[::sharing].flatten(0, 1).clone()

    def from_first(tensor: Any) -> Any:
        return recursively_apply(without_copies, from_all(tensor))

    if gather == from_all:  # Seq2SeqTrainer's
        return from_first(data)
    with overriding(accelerator, {"gather": from_first}):
        return gather(data)
