"""Hooks on the steps of one optimizer or of all, which are there only while they have work. Imports no torch.

torch loops over its hooks as it runs them, so a hook can neither add nor remove another of its own kind.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.features.optimizers.table import record_of
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import Plan, count_global_step_hooks, replacing_hooks, run_first
from fsdp_compat.fsdp.sharded_model import Handler

Hook = Callable[[Any, Any, Any], Any]  # gets the optimizer, and the step's args and kwargs
T = TypeVar("T")


class StepWatch(Generic[T]):
    """A hook ahead of every optimizer's step, for as long as some owner waits for one."""

    def __init__(self, before_step: Hook) -> None:
        self._before_step = before_step
        self._owners: weakref.WeakKeyDictionary[T, None] = weakref.WeakKeyDictionary()

    def owners(self) -> list[T]:
        """List them in the order in which they came, which collectives may rely on."""
        return list(self._owners)

    def add(self, patch_id: str, owner: T) -> None:
        """The owner is held weakly. If it is alive when the patch is undone, it must call `remove`."""
        self._owners[owner] = None
        if self not in _handles:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            _handles[self] = register_optimizer_step_pre_hook(self._before_step)
            marks.on_undo(patch_id, self, StepWatch.unhook_if_idle)

    def finish(self, owner: T) -> None:
        """Remove an owner from inside the hook. The patch needs `TIDYING` among its targets."""
        self._owners.pop(owner, None)

    def remove(self, owner: T) -> None:
        """Remove an owner that is closed."""
        self._owners.pop(owner, None)
        self.unhook_if_idle()

    def release(self, owner: T) -> None:
        """Remove an owner in a pass."""
        self._owners.pop(owner, None)
        if self in _handles:
            self.tidy()

    def tidy(self) -> None:
        """Another's global hook may be running this pass, from inside torch's loop. An idle hook then stays."""
        if not self._owners and self in _handles and count_global_step_hooks() == len(_handles):
            _handles.pop(self).remove()

    def unhook_if_idle(self) -> None:
        if not self._owners and self in _handles:
            _handles.pop(self).remove()


class _Tidying(Handler):
    def before_forward(self, *_: Any) -> None:
        for watch in list(_handles):
            watch.tidy()


_handles: dict[StepWatch[Any], Any] = {}
TIDYING = events.each_model(_Tidying)


def hook_step(
    patch_id: str, optimizer: Optimizer, before: Hook | None, after: Hook, is_outermost: bool = False
) -> None:
    """Hook one optimizer, once for each patch. The pair lies inside the hooks that it has so far, or around them."""
    hooks = record_of(optimizer).hooks
    if patch_id in hooks:
        return
    handle = optimizer.register_step_post_hook(after)
    hooks[patch_id] = [handle if is_outermost else run_first(handle)]
    if before:
        handle = optimizer.register_step_pre_hook(before)
        hooks[patch_id].append(run_first(handle) if is_outermost else handle)
    marks.on_undo(patch_id, optimizer, functools.partial(unhook_step, patch_id))


def unhook_step(patch_id: str, optimizer: Optimizer) -> None:
    for handle in record_of(optimizer).hooks.pop(patch_id, ()):
        handle.remove()


def take_over_step(patch_id: str, optimizer: Optimizer, kind: type, plan: Plan) -> None:
    """At each step `plan` may give a function that does the update in place of the `step` of the class `kind`."""
    if patch_id not in record_of(optimizer).hooks:
        hook_step(patch_id, optimizer, *replacing_hooks(type(optimizer), kind, plan))
