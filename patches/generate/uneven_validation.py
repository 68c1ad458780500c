"""Every forward pass gathers, so with `even_batches=False` the ranks that have one more batch wait for the others.

Those are already in `reduce` or `gather`. Here they first repeat their last pass. Delete this patch when accelerate's
`join_uneven_inputs` covers FSDP.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.uneven_ranks import evaluation
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import UnitState, is_in_pass, runs_on_copy

COLLECTIVES = ("gather", "gather_object", "reduce", "pad_across_processes", "broadcast", "broadcast_object_list")


def iterate(original: Original, loader: Any) -> Any:
    sampler: Any = getattr(loader, "batch_sampler", None)
    is_even = getattr(sampler, "even_batches", True) or sampler.split_batches or sampler.drop_last
    if is_even or not hasattr(sampler.batch_sampler, "__len__"):
        return original(loader)
    common, extra = divmod(len(sampler.batch_sampler), sampler.num_processes)
    return watching(original(loader), common - loader.skip_batches) if extra else original(loader)


def watching(batches: Iterator[Any], common: int) -> Iterator[Any]:
    for number, batch in enumerate(batches, 1):
        if number <= common:
            evaluation.begin_batch()
        yield batch
        if number == common:
            evaluation.end_common_batches()


def before_forward(state: UnitState, module: Any, args: Any, kwargs: Any) -> None:
    if not is_in_pass(state) and not runs_on_copy(state):
        evaluation.before_pass(state, module, args, kwargs)


def collective(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    evaluation.serve_the_others()
    return original(*args, **kwargs)


@contextlib.contextmanager
def join(original: Original, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    with original(*args, **kwargs):
        yield
    evaluation.serve_the_others()


PATCH = Patch(
    id=evaluation.ID,
    fixes="a validation loop in which some ranks have one more batch finishes",
    symptom="With even_batches=False the job hangs at the end of validation",
    after=("stale-after-eval", "stale-after-step", "skipped-units", "skipped-units-fsdp1", "replicas-start-apart"),
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"accelerate": Range()},
    collective="none; at the end of an uneven loader the ranks meet in the store",
    targets=(
        Wrap("accelerate.data_loader", "DataLoaderShard.__iter__", iterate),
        *events.before_forward(before_forward),
        *(Wrap("accelerate.utils.operations", name, collective) for name in COLLECTIVES),
        Wrap("accelerate.state", "PartialState.wait_for_everyone", collective),
        Wrap("accelerate.accelerator", "Accelerator.save_state", collective),
        Wrap("accelerate.accelerator", "Accelerator.join_uneven_inputs", join),
    ),
)
