"""FSDP rebuilds the lists, dicts and dataclasses among a unit's arguments, to cast and hook the tensors in them.

What a block then writes into one is lost: a penalty never reaches the loss, and keys that are meant for a later layer
never reach it. Here a unit gets the caller's own container if FSDP has changed nothing in it. Otherwise its edits are
passed on when it returns. Delete this patch when FSDP keeps the caller's containers.
"""

import sys
import weakref
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import compiling, events
from fsdp_compat.fsdp.containers import EDITABLE, FIELDS, Loan
from fsdp_compat.fsdp.passes import late_hooks
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, is_root, precision_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2
from fsdp_compat.fsdp.tensors import has_saved_tensor_hooks, is_compiling, is_in_backward

FSDP1_COPIES, LENT = Demand(), Demand()
# Those of the running units, each with the hook that drops it after an error.
_loans: "weakref.WeakKeyDictionary[UnitState, list[tuple[Loan, Any]]]" = weakref.WeakKeyDictionary()


def pre_forward(
    original: Original, state: Any, module: Module, args: Any, kwargs: Any, *more: Any, **named: Any
) -> Any:
    """It runs for each unit in every step, so it looks for containers without a further call."""
    inputs = original(state, module, args, kwargs, *more, **named)
    values = [*args, *kwargs.values()]
    for value in values:
        if isinstance(value, tuple):
            values.extend(value)
        elif isinstance(value, EDITABLE) or hasattr(type(value), FIELDS):
            return lend(state, module, (args, kwargs), inputs)
    return inputs


class CastArguments(Handler):
    """FSDP1 copies containers where it casts inputs. Without a cast it only moves the root's, as DDP does."""

    fsdp = 1
    given: Any = None

    @classmethod
    def start(cls, model: ShardedModel) -> "CastArguments | None":
        casting = [policy for policy in map(precision_of, model.states) if policy.param_dtype]
        if any(policy.cast_forward_inputs for policy in casting):
            FSDP1_COPIES.turn_on()
        return cls(model) if casting else None

    def forward_begun(self, module: Module, args: Any, kwargs: Any) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, (tuple, *EDITABLE)) or hasattr(type(value), FIELDS):
                self.given = args, kwargs
                FSDP1_COPIES.turn_on()


def fsdp1_pre_forward(
    original: Original, state: Any, handle: Any, unshard_fn: Any, module: Module, args: Any, kwargs: Any
) -> Any:
    inputs = original(state, handle, unshard_fn, module, args, kwargs)
    if is_root(state) and (root := CastArguments.of(state)) and root.given:
        (args, kwargs), root.given = root.given, None
    return pre_forward(lambda *_: inputs, state, module, args, kwargs)


def lend(state: UnitState, module: Module, given: Any, got: Any) -> Any:
    if is_compiling() or is_in_backward():  # a recomputed unit's edits are those of its first run
        return got
    loan = Loan(is_root(state), has_saved_tensor_hooks())
    hook = None if compiling.has_been_asked() else drop_after_error(module, loan)  # each new hook would recompile
    _loans.setdefault(state, []).append((loan, hook))  # a unit of several modules begins once for each
    LENT.turn_on()
    note(PATCH.id, "what a unit writes into a list or dict that it was given reaches its caller")
    return loan.lend_arguments(given, got)


def drop_after_error(module: Module, loan: Loan) -> Any:
    """The loan would keep the failed pass's activations, while a script that ran out of memory tries again."""
    handled = sys.exc_info()[1]

    def drop(*_: Any) -> None:
        if sys.exc_info()[1] is not handled:
            loan.drop()

    return module.register_forward_hook(drop, always_call=True)


def post_forward(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original(state, *args, **kwargs)
    if is_compiling():
        return output
    for loan, hook in _loans.pop(state, ()):
        if hook:
            hook.remove()
        added, is_passed_on = loan.settle(args[-1])
        if added:  # they are outputs too, and FSDP has not seen them
            late_hooks.hook_missed_outputs(state, added, PATCH.id)
        if is_passed_on:
            announce(
                PATCH.id,
                "a unit's edits of a list or dict reach its caller, as on one process. To hide them, also from a "
                "recomputation, let the unit edit a copy",
            )
    return output


PATCH = Patch(
    id="shared-containers",
    fixes="what a unit writes into a list, dict or dataclass that it was given reaches its caller",
    symptom="A list that the blocks append to stays empty, or a layer finds no key in the dict that the layers share",
    after=("checkpointing-recompute", "frozen-unit-memory"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/huggingface/transformers/issues/45663",
    targets=(
        *events.each_model(CastArguments),
        Wrap(FSDP1_RUNTIME, "_pre_forward", fsdp1_pre_forward, demand=FSDP1_COPIES),
        Wrap(FSDP1_RUNTIME, "_post_forward", post_forward, demand=LENT),
        Wrap(FSDP2_STATE, "FSDPState._pre_forward", pre_forward, when=HAS_FSDP2),
        Wrap(FSDP2_STATE, "FSDPState._post_forward", post_forward, when=HAS_FSDP2, demand=LENT),
    ),
)
