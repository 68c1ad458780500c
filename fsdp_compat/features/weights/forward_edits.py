"""Decides when a model's gathered weights are watched for edits. Imports no torch at the top."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce
from fsdp_compat.fsdp.param_groups import is_resting
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, param_groups, runs_on_copy
from fsdp_compat.fsdp.units import class_name

if TYPE_CHECKING:
    from fsdp_compat.fsdp.weights.edit_watch import EditWatch

ID = "edited-weights"
WATCHED_PASSES = 3  # in each mode: training or evaluating, with gradients or without
_FIRST_HOOK, _LAST_HOOK = -2, -3  # keys that changed with each pass would make torch.compile start over


class ForwardEdits(Handler):
    """Watches every unit in the first passes, and from then on those that were written to."""

    def __init__(self, model: ShardedModel) -> None:
        from fsdp_compat.fsdp.weights.edit_watch import EditWatch

        super().__init__(model)
        pairs = ((state, group) for state in model.states for group in param_groups(state))
        self.watches = {group: EditWatch(state, group, self._note) for state, group in pairs}
        self.passes: dict[tuple[bool, bool], int] = {}
        self.edited: set[EditWatch] = set()
        self.gathered_by_user: set[EditWatch] = set()
        self._pass: contextlib.ExitStack | None = None
        self._is_in_hooks = False

    def forward_begun(self, module: Module, *_: Any) -> None:
        import torch

        if self._pass:  # the last one raised
            self._end_pass()
        if self.gathered_by_user:
            self.gathered_by_user = {watch for watch in self.gathered_by_user if is_resting(watch.group)}
        mode = module.training, torch.is_grad_enabled()
        count = self.passes.get(mode, 0)
        watches = self.watches.values() if count < WATCHED_PASSES else self.edited
        if watches and not runs_on_copy(self.root):
            self.passes[mode], self._pass = count + 1, contextlib.ExitStack()
            for watch in watches:
                watch.in_each_call(self._pass)
            if self.model.fsdp == 2:
                self._end_after_hooks(module, self._pass)

    def _end_after_hooks(self, module: Module, stack: contextlib.ExitStack) -> None:
        """The user's hook on the root may run after FSDP2's, and undo an edit. A call of a part runs neither."""
        from fsdp_compat.fsdp.gathered.base import eager
        from fsdp_compat.fsdp.user_hooks import watches_pass

        if watches_pass(module):
            for key, hook in {_FIRST_HOOK: self._begin_hooks, _LAST_HOOK: self._end_hooks}.items():
                module._forward_hooks[key] = eager(hook)
                stack.callback(module._forward_hooks.pop, key, None)
            module._forward_hooks.move_to_end(_FIRST_HOOK, last=False)

    def _begin_hooks(self, *_: Any) -> None:
        self._is_in_hooks = True

    def _end_hooks(self, *_: Any) -> None:
        self._is_in_hooks = False
        self.after_forward()

    def after_forward(self) -> None:
        import torch

        if self._is_in_hooks:
            return
        if self._pass:
            self._end_pass()
        elif torch.is_grad_enabled():
            return
        if self.model.fsdp == 2 and not runs_on_copy(self.root):
            self.watch_what_is_left()

    def _end_pass(self) -> None:
        stack, self._pass, self._is_in_hooks = self._pass, None, False
        if stack:
            stack.close()

    def watch_what_is_left(self) -> None:
        """Under FSDP2, the user's `parameters()` now gives these copies."""
        for group, watch in self.watches.items():
            if is_resting(group) and watch not in self.gathered_by_user:
                watch.until_freed()

    def hand_over(self, state: UnitState) -> None:
        for watch in self._watches_of(state):
            watch.finish()
            self.gathered_by_user.add(watch)

    def keep(self, state: UnitState) -> None:
        for watch in self._watches_of(state):
            watch.keep()

    def discard(self, state: UnitState) -> None:
        for watch in self._watches_of(state):
            watch.discard()

    def for_own_copies(self, state: UnitState) -> Callable[[contextlib.ExitStack], None]:
        """Call it before FSDP is taken out of a unit, and its result whenever the unit gets a copy of our making."""
        parts = {watch: watch.parts() for watch in self._watches_of(state) if watch not in self.gathered_by_user}
        unseen = set(parts)

        def on_gathered(stack: contextlib.ExitStack) -> None:
            for watch in parts.keys() & (unseen | self.edited):
                watch.until_closed(parts[watch], stack)
            unseen.clear()

        return on_gathered

    def _watches_of(self, state: UnitState) -> list["EditWatch"]:
        return [self.watches[group] for group in param_groups(state)]

    def _note(self, watch: "EditWatch", holder: Module) -> None:
        self.edited.add(watch)
        announce(
            ID, f"the shards take edits of gathered weights, which FSDP drops, such as one in {class_name(holder)}"
        )

    def close(self) -> None:
        self._end_pass()
        for watch in self.watches.values():
            watch.finish()
