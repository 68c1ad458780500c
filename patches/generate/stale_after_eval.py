"""FSDP keeps the root gathered after a forward pass, for the backward pass to free. An evaluation has none.

The next pass then reuses that copy, though the shards may have moved on, and under FSDP2 `parameters()` returns the
copy, in low precision and with no gradients. This patch frees the copy once a shard has changed, and until then has
`parameters()` give the shards. Delete it when torch notices that a shard has changed under a gathered copy.
"""

from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.left_gathered import AFTER_EVAL, left_gathered
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import reshard_before_summon
from fsdp_compat.fsdp.states import UnitState, is_in_own_pass, is_in_pass, is_root, root_of, runs_on_copy, state_of
from fsdp_compat.fsdp.targets import FSDP2, HAS_FSDP2

_IN_PASS, _IS_NESTED = "_fsdp_compat_evaluates", "_fsdp_compat_nested_pass"


def before_forward(state: UnitState, *_: Any) -> None:
    vars(state)[_IS_NESTED] = is_nested = is_in_own_pass(state) or runs_on_copy(state)
    if is_root(state) and not is_nested:
        left_gathered(state).refresh()


def forward_begun(root: UnitState, *_: Any) -> None:
    import torch

    if not vars(root).get(_IS_NESTED):
        vars(root)[_IN_PASS] = not torch.is_grad_enabled()
        left_gathered(root).hand_over() if torch.is_grad_enabled() else left_gathered(root).begin_pass()


def after_forward(root: UnitState) -> None:
    if vars(root).pop(_IN_PASS, False):
        left_gathered(root).end_pass()


def before_summon(state: UnitState, writeback: bool) -> None:
    """It would read the copy, and free it afterwards."""
    if is_root(state) and not runs_on_copy(state):
        left_gathered(state).refresh(may_vote=False)
        left_gathered(state).was_freed = False  # every rank is here
    else:
        reshard_before_summon(state)


def fsdp2_unshard(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    root = root_of(state_of(module))
    if root and not runs_on_copy(root) and not is_in_pass(root):
        left_gathered(root).refresh(may_vote=False)
        left_gathered(root).hand_over()  # what the user gathers is theirs to free
    return original(module, *args, **kwargs)


PATCH = Patch(
    id=AFTER_EVAL,
    fixes="an evaluation leaves no gathered copy for a later step or save to read",
    symptom="Training differs when the model is evaluated before optimizer.step(), or its embedding stops learning",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="one small all-reduce in a pass that follows one without gradients, if FSDP gathers in it anyway",
    targets=(
        *events.before_forward(before_forward),
        *events.forward_begun(forward_begun),
        *events.after_forward(after_forward),
        *events.before_summon(before_summon),
        Wrap(FSDP2, "FSDPModule.unshard", fsdp2_unshard, when=HAS_FSDP2),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/149029",
)
