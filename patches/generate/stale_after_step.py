"""After a forward pass with gradients, FSDP keeps the root gathered until the backward pass frees it.

If that backward pass never comes, as after an evaluation outside `no_grad` or a skipped batch, a step or an edit
changes the shards and the next pass still reads the old copy. This patch frees the copy then. Delete it when torch
notices that a shard has changed under a gathered copy.
"""

import functools
from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.left_gathered import AFTER_STEP, free_copies_of, left_gathered
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import UnitState, is_in_pass, is_root, runs_on_copy

SCHEDULE_FREE = {"AdamW": Range(), "SGD": Range(), "RAdam": Range("1.4")}


def before_forward(state: UnitState, *_: Any) -> None:
    if is_root(state) and not runs_on_copy(state) and not is_in_pass(state):
        left_gathered(state).refresh()


def after_forward(root: UnitState) -> None:
    import torch

    if torch.is_grad_enabled() and not runs_on_copy(root):
        left_gathered(root).end_pass(AFTER_STEP)


def end_backward(root: UnitState) -> None:
    left_gathered(root).hand_over()


def switch_mode(trains: bool, original: Original, optimizer: Any) -> Any:
    """A schedule-free optimizer that has stepped moves the weights here, on the ranks that hold a part of them."""
    moving = [group for group in optimizer.param_groups if group["train_mode"] != trains and group["k"]]
    free_copies_of(parameter for group in moving for parameter in group["params"] if parameter.requires_grad)
    return original(optimizer)


PATCH = Patch(
    id=AFTER_STEP,
    fixes="a forward pass with no backward pass leaves no old weights for the pass after a step or an edit",
    symptom="Training differs when a batch is skipped, or the model is run outside no_grad, before optimizer.step()",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="none; the ranks meet in the store after an edit",
    targets=(
        *events.before_forward(before_forward),
        *events.after_forward(after_forward),
        *events.before_backward_ends(end_backward),
        *(
            Wrap(
                f"schedulefree.{kind.lower()}_schedulefree",
                f"{kind}ScheduleFree.{mode}",
                functools.partial(switch_mode, mode == "train"),
                when={"schedulefree": versions},
            )
            for kind, versions in SCHEDULE_FREE.items()
            for mode in ("train", "eval")
        ),
    ),
)
