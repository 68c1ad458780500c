"""Weights that are used outside a forward pass of the whole model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Trainer
from fsdp_compat.engine.messages import announce, is_announced, note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.weights.part_calls import (
    ID,
    WholePasses,
    call_part,
)
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules, states_around
from fsdp_compat.fsdp.param_groups import has_shards, keeps_original_parameters
from fsdp_compat.fsdp.passes import unit_calls
from fsdp_compat.fsdp.passes.unit_calls import INTERCEPTOR, Interceptor
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, modules_of, param_groups, runs_on_copy
from fsdp_compat.fsdp.targets import FSDP1_HANDLE
from fsdp_compat.fsdp.units import is_fsdp1, is_fsdp2, uncompiled


def intercept(unit: Any) -> None:
    if isinstance(vars(unit).get(INTERCEPTOR), Interceptor):
        del vars(unit)[INTERCEPTOR]
    for module in own_modules(unit):
        if module is not unit and not is_fsdp2(module) and vars(module).get(INTERCEPTOR) is None:
            vars(module)[INTERCEPTOR] = Interceptor(call_part, module)
    marks.on_undo(ID, unit, stop_intercepting)


def stop_intercepting(unit: Any) -> None:
    for module in own_modules(unit):
        if isinstance(vars(module).get(INTERCEPTOR), Interceptor | None):
            vars(module).pop(INTERCEPTOR, None)


def before_first_use(state: UnitState) -> None:
    if len(modules_of(state)) > 1 and (outermost := states_around(modules_of(state)[0])[0]) is not state:
        unit_calls.initialize(outermost)  # a list of modules cannot be a root
    elif unit_calls.demote_inner_roots(state):
        note(ID, "a unit that ran before the whole model is no longer a root")
    unit_calls.remember_resharding(state, ID)


def write_back(original: Original, handle: Any) -> Any:
    unit_calls.drop_views(handle)
    return original(handle)


DROP_VIEWS = Wrap(FSDP1_HANDLE, "FlatParamHandle._writeback_orig_params", write_back, demand=unit_calls.LEAVES_VIEWS)
PATCH = Patch(
    id=ID,
    fixes="any part of a sharded model can be called, with or without gradients, before or after the first step",
    symptom='model.encode(...) or unwrap_model(model)(...) fails with "\'weight\' must be 2-D" or "got mixed"',
    needs=("stale-after-eval", "stale-after-step"),
    cause="""
        FSDP gathers a unit's weights only in that unit's forward pass, and takes the first unit that runs for the root.
        So the inner model, the embedding or a method such as `encode` finds shards, or breaks the next call of the
        whole model. Here a call of any part runs as a pass of the units that hold its weights. Delete this patch when
        FSDP does that.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/109385",
    collective="none of its own; the ranks meet in the store before a call of a part that must be gathered",
    targets=(
        *events.unit_made(intercept),
        *events.before_first_use(before_first_use),
        *events.each_model(WholePasses),
        DROP_VIEWS,
    ),
)


READS_WHOLE = "compute_loss gets the root's weights whole, not this rank's slices, so do not sum them over the ranks"
HAS_OWN_LOSS = Demand()
_in_loss: dict[UnitState, contextlib.ExitStack] = {}  # for each root whose Trainer computes a loss, what ends with it


class RootWeights(Handler):
    fsdp = 1

    @classmethod
    def start(cls, model: ShardedModel) -> "RootWeights | None":
        has_slices = any(map(keeps_original_parameters, param_groups(model.root)))
        return cls(model) if has_slices and HAS_OWN_LOSS.is_on else None

    def after_forward(self) -> None:
        if self.root in _in_loss and not runs_on_copy(self.root):
            from fsdp_compat.fsdp.weights.edit_watch import EditWatch
            from fsdp_compat.fsdp.weights.editable_views import editable
            from fsdp_compat.fsdp.weights.noticed_reads import noticing_reads

            (handle,) = param_groups(self.root)
            views = editable(unit_calls.views_of_last_pass(handle))
            unit_calls.leave_views(handle, views)
            watch = EditWatch(self.root, handle, lambda *_: None)  # on stock, an edit here is one of the shard
            watch.until_closed(watch.parts(), _in_loss[self.root])
            if has_shards(handle) and not is_announced(READS_ROOT.id):
                say = functools.partial(announce, READS_ROOT.id, READS_WHOLE)
                _in_loss[self.root].enter_context(noticing_reads([view for *_, view in views], say))

    def close(self) -> None:
        unit_calls.drop_views(*param_groups(self.root))


def wrap_model(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if trainer.is_fsdp_enabled and has_own_loss(trainer):
        HAS_OWN_LOSS.turn_on()
    return original(trainer, *args, **kwargs)


def has_own_loss(trainer: Trainer) -> bool:
    import transformers

    is_trainers = getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    return not is_trainers or getattr(trainer, "compute_loss_func", None) is not None


def around_loss(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    usual, root = original(trainer, *args, **kwargs), uncompiled(trainer.model_wrapped)
    return computing_loss(root, usual) if is_fsdp1(root) and has_own_loss(trainer) and root not in _in_loss else usual


@contextlib.contextmanager
def computing_loss(root: UnitState, usual: Any) -> Iterator[None]:
    """With gradients the views stay until the backward pass, which may recompute the loss."""
    import torch

    with usual, contextlib.ExitStack() as stack:
        for handle in filter(keeps_original_parameters, param_groups(root)):
            stack.enter_context(unit_calls.keeping_cast_copy(handle))
            if not torch.is_grad_enabled():
                stack.callback(unit_calls.drop_views, handle)
        _in_loss[root] = stack
        stack.callback(_in_loss.pop, root)
        yield


READS_ROOT = Patch(
    id="loss-reads-head",
    fixes="under FSDP1, Trainer's compute_loss may read the head's weight after the pass, as a chunked loss does",
    symptom="In compute_loss, hidden @ model.lm_head.weight.T fails with size mismatch, got input (8), mat, vec (0)",
    needs=(ID,),
    cause="""
        FSDP1 keeps the root gathered from its forward pass to its backward pass. With `use_orig_params` it still puts
        flat slices back on the modules in between, where FSDP2 leaves the whole weights. Inside a loss of the user's
        own, which Trainer promises to run as on one process, this patch leaves them too. `parameters()` gives the
        slices as before, and they get any edit. Delete it when FSDP1 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range(), "transformers": Range()},
    targets=(
        Wrap("transformers.trainer", "Trainer._wrap_model", wrap_model),
        Wrap("transformers.trainer", "Trainer.compute_loss_context_manager", around_loss, demand=HAS_OWN_LOSS),
        *events.each_model(RootWeights),
        DROP_VIEWS,
    ),
)
