"""Every forward pass gathers, so with `even_batches=False` the ranks that have one more batch wait for the others.

Those are already in `reduce` or `gather`. Here they first repeat their last pass. The loaders are left alone. Delete
this patch when accelerate's `join_uneven_inputs` covers FSDP.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.generate import uneven_evaluation
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import is_in_pass, runs_on_copy
from fsdp_compat.fsdp.tensors import is_in_backward

COLLECTIVES = ("gather", "gather_object", "reduce", "pad_across_processes", "broadcast", "broadcast_object_list")

_may_be_uneven = False  # the script has said so, on every rank


def configure(original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _may_be_uneven
    result = original(owner, *args, **kwargs)
    _may_be_uneven |= not owner.even_batches
    return result


class ValidationPasses(Handler):
    def before_forward(self, *_: Any) -> None:
        if _may_be_uneven and not is_in_pass(self.root) and not runs_on_copy(self.root) and not is_in_backward():
            uneven_evaluation.before_pass(self.root)

    def forward_begun(self, module: Module, args: Any, kwargs: Any) -> None:
        if _may_be_uneven and not runs_on_copy(self.root) and not is_in_backward():
            uneven_evaluation.remember_pass(self.root, module, args, kwargs)


def collective(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    uneven_evaluation.serve_the_others()
    return original(*args, **kwargs)


@contextlib.contextmanager
def join(
    original: Original, accelerator: Accelerator, joinables: Any, even_batches: bool | None = None
) -> Iterator[None]:
    global _may_be_uneven
    _may_be_uneven |= even_batches is False
    with original(accelerator, joinables, even_batches):
        yield
    uneven_evaluation.serve_the_others()


PATCH = Patch(
    id=uneven_evaluation.ID,
    fixes="a validation loop in which some ranks have one more batch finishes",
    symptom="With even_batches=False the job hangs at the end of validation",
    after=("stale-after-eval", "stale-after-step", "skipped-units", "skipped-units-fsdp1"),
    kind=Kind.RESCUE,
    harm=Harm.HANG,
    affects={"accelerate": Range()},
    upstream="https://github.com/PrimeIntellect-ai/prime-rl/issues/2515",
    collective="only with even_batches=False: a meeting in the store before each evaluated batch that gathers",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.__init__", configure),
        Wrap("accelerate.data_loader", "BatchSamplerShard.__init__", configure),
        *events.each_model(ValidationPasses),
        *(Wrap("accelerate.utils.operations", name, collective) for name in COLLECTIVES),
        Wrap("accelerate.state", "PartialState.wait_for_everyone", collective),
        Wrap("accelerate.accelerator", "Accelerator.join_uneven_inputs", join),
    ),
)
