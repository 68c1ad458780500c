"""An iterable dataset under FSDP with tensor parallelism is refused, and the way out trains as on one process."""

from collections.abc import Iterator

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import layouts, reference, toys
from fsdp_compat.scenarios.case import Case


class StreamedRows(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[toys.Batch]:
        return iter(toys.rows_of(toys.lm_batch(layouts.ROWS)))


def train(layout: str) -> str:
    base, batch = toys.llama(), toys.lm_batch(layouts.ROWS)

    def run(**options: object) -> str:
        model = layouts.loaded(layout, base)
        trainer = layouts.trainer_of(layout, model, batch, max_steps=1, **options)
        trainer.train_dataset = StreamedRows()
        trainer.train()
        return reference.expect_weights(model, reference.adam(base, batch, 1))

    try:
        return run()
    except FsdpCompatError:
        return run(accelerator_config={"dispatch_batches": False})


CASES = [
    Case(train, ("tensors",), fails_with="weights differ", proven_on=("latest",), needs=layouts.WITH_TENSORS, ranks=4),
    Case(
        train,
        ("launched-tensors",),
        fails_with="weights differ",
        proven_on=("v4.57",),
        needs=layouts.LAUNCHED_TENSORS,
        ranks=4,
    ),
]
