"""After a forward pass with gradients, FSDP keeps the root gathered until the backward pass frees it.

If that backward pass never comes, as after an evaluation outside `no_grad` or a skipped batch, a step or an edit
changes the shards and the next pass still reads the old copy. This patch frees the copy then. Delete it when torch
notices that a shard has changed under a gathered copy.
"""

import functools
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.features.left_gathered import (
    AFTER_STEP,
    CHANGE,
    free_before_step,
    free_copies,
    free_stepped,
    stop_waiting,
)
from fsdp_compat.features.optimizers import pairing
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import is_resting, shards_of
from fsdp_compat.fsdp.peers import peers_of
from fsdp_compat.fsdp.states import UnitState, groups_under, is_in_pass, runs_on_copy
from fsdp_compat.fsdp.tensors import edits_of
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

EDITS = "_fsdp_compat_edits"  # how often each gathered group's shards had been edited when the pass ended


def count_edits(group: Any) -> int:
    return sum(map(edits_of, shards_of(group)))


def before_forward(root: UnitState, *_: Any) -> None:
    if EDITS not in vars(root) or runs_on_copy(root) or is_in_pass(root):
        return
    if any(is_resting(group) and count != count_edits(group) for group, count in vars(root).pop(EDITS)):
        if peers := peers_of(root):
            wait_for_all_ranks("a forward pass after a change of the weights", "Change them on all.", peers.groups[0])
        announce(AFTER_STEP, CHANGE)
        free_copies(root)


def forward_begun(root: UnitState, *_: Any) -> None:
    import torch

    if torch.is_grad_enabled() and not runs_on_copy(root):
        free_before_step(root, AFTER_STEP)


def after_forward(root: UnitState) -> None:
    import torch

    if torch.is_grad_enabled() and not runs_on_copy(root):
        vars(root)[EDITS] = [(group, count_edits(group)) for group in groups_under(root) if is_resting(group)]


def end_backward(root: UnitState) -> None:
    stop_waiting(root, AFTER_STEP)
    vars(root).pop(EDITS, None)


def paired(optimizer: Any) -> None:
    """A schedule-free optimizer moves the weights in these calls, and only on the ranks that hold a part of them."""
    for name in ("train", "eval") if "train_mode" in optimizer.defaults else ():
        vars(optimizer).setdefault(name, functools.partial(switch_mode, optimizer, name))


def switch_mode(optimizer: Any, name: str) -> Any:
    if any(group["train_mode"] != (name == "train") for group in optimizer.param_groups):
        free_stepped(optimizer)
    return getattr(type(optimizer), name)(optimizer)


PATCH = Patch(
    id=AFTER_STEP,
    fixes="a forward pass with no backward pass leaves no old weights for the pass after a step or an edit",
    symptom="Training differs when a batch is skipped, or the model is run outside no_grad, before optimizer.step()",
    after=("early-optimizer",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.before_forward(before_forward),
        *events.forward_begun(forward_begun),
        *events.after_forward(after_forward),
        *events.before_backward_ends(end_backward),
        *pairing.when_paired(paired),
    ),
)
