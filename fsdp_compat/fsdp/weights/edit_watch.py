"""Watches the gathered weights of one parameter group for as long as it is asked to, and costs nothing in between."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine.overriding import overriding
from fsdp_compat.fsdp.param_groups import KEEP_EDITS, has_shards, is_freed_by_forward
from fsdp_compat.fsdp.replicas import replicated_over
from fsdp_compat.fsdp.states import ParamGroup, UnitState, device_of, fsdp_version, modules_of
from fsdp_compat.fsdp.user_hooks import watches_pass
from fsdp_compat.fsdp.weights.backups import Backups
from fsdp_compat.fsdp.weights.edited_copies import OwnPart, WatchedCopy, own_parts, start_watching

# The group's methods that run when a forward pass gets the weights, and when it is done with them.
_AROUND_FORWARD = {1: ("unshard", "reshard"), 2: ("pre_forward", "post_forward")}


class EditWatch:
    def __init__(self, state: UnitState, group: ParamGroup, on_edit: Callable[["EditWatch", Any], object]) -> None:
        """`on_edit` gets this watch and a module whose weight was written to."""
        self.state, self.group, self._on_edit = state, group, on_edit
        self._copies: list[WatchedCopy] = []
        self._until_freed: contextlib.ExitStack | None = None
        self._until_backward = contextlib.ExitStack()
        self._backups = Backups(modules_of(state))

    def parts(self) -> list[OwnPart]:
        """`max_norm` rescales the rows that this rank looks up, which would set replicas apart."""
        parts = list(own_parts(self.state, self.group))
        others = [part for part in parts if not any(_has_max_norm(module) for module, _ in part.holders)]
        return others if len(others) < len(parts) and replicated_over(self.state, self.group) else parts

    def in_each_call(self, stack: contextlib.ExitStack) -> None:
        """Watch the unit's forward passes until the stack is closed."""
        if self._until_freed:  # the pass's own edits cannot wait, since a write to the shard may go unseen
            stack.callback(self._keep, [copy for copy in self._copies if not copy.is_edited()])
            return
        begin, end = _AROUND_FORWARD[fsdp_version(self.state)]
        methods = {
            begin: functools.partial(self._begin_after, getattr(self.group, begin)),
            end: functools.partial(self._end_call_before, getattr(self.group, end)),
        }
        stack.enter_context(overriding(self.group, methods))
        stack.callback(self._end_call)

    def until_closed(self, parts: list[OwnPart], stack: contextlib.ExitStack) -> None:
        if not self._until_freed:
            self._begin(parts)
            stack.callback(self.finish)

    def until_freed(self) -> None:
        """Watch what FSDP2 has left on the modules. An edit that is undone by then never reaches the shard."""
        if not self._until_freed:
            self._begin(self.parts())
            free = functools.partial(self._finish_before, self.group._to_sharded)
            self._until_freed = contextlib.ExitStack()
            self._until_freed.enter_context(overriding(self.group, {"_to_sharded": free, KEEP_EDITS: self.keep}))

    def discard(self) -> None:
        """Stop watching what FSDP2 has left on the modules, and keep no edit of it."""
        if self._until_freed:
            self._stop()

    def keep(self) -> None:
        self._keep(self._copies)

    def _keep(self, copies: list[WatchedCopy]) -> list[WatchedCopy]:
        if written := [copy for copy in copies if copy.keep_edit(self._backups)]:
            self._gather_after_writes()
            self._on_edit(self, written[0].part.holders[0][0])
        return written

    def _watch_undoing(self, edited: list[WatchedCopy]) -> None:
        """The backward pass may undo an edit of a copy that FSDP1 keeps for it."""
        copies = [WatchedCopy(copy.part, copy.tensor) for copy in edited]
        free = functools.partial(self._finish_before, self.group._free_unsharded_flat_param)
        self._until_backward.enter_context(overriding(self.group, {"_free_unsharded_flat_param": free}))
        for copy in copies:
            self._until_backward.callback(copy.writes.close)
        self._until_backward.callback(self._keep_undoing, copies)

    def _keep_undoing(self, copies: list[WatchedCopy]) -> None:
        if [copy for copy in copies if copy.keep_undoing()]:
            self._gather_after_writes()

    def finish(self) -> None:
        self._until_backward.close()
        self._end_call()

    def _end_call(self) -> None:
        self.keep()
        self._stop()

    def _stop(self) -> None:
        for copy in self._copies:
            copy.writes.close()
        stack, self._until_freed, self._copies = self._until_freed, None, []
        if stack:
            stack.close()

    def _begin(self, parts: list[OwnPart]) -> None:
        self.finish()
        self._copies = start_watching(parts)

    def _begin_after(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._begin(self.parts())
        return result

    def _end_call_before(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The user's hook may run after FSDP2's, and undo an edit or assign the old data again.
        has_hooks = fsdp_version(self.state) == 2 and any(map(watches_pass, modules_of(self.state)))
        if has_hooks and not is_freed_by_forward(self.group):
            free = functools.partial(self._finish_before, self.group._to_sharded)
            self._until_backward.enter_context(overriding(self.group, {"_to_sharded": free}))
            return original(*args, **kwargs)
        swapped = [copy for copy in self._copies if has_hooks and copy.was_given_new_data()]
        self._copies = [copy for copy in self._copies if copy not in swapped]
        edited = self._keep(self._copies)
        self.finish()
        self._copies = swapped  # until the pass ends, or calls the unit again
        if edited and fsdp_version(self.state) == 1 and has_shards(self.group) and torch.is_grad_enabled():
            self._watch_undoing(edited)  # it ends at once if this call frees the copy
        return original(*args, **kwargs)

    def _finish_before(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.finish()
        return original(*args, **kwargs)

    def _gather_after_writes(self) -> None:
        """FSDP reads the shards on streams that wait for the compute stream only when a forward pass begins."""
        if (device := device_of(self.state)).type == "cpu":
            return
        if fsdp_version(self.state) == 1:
            streams = self.state._pre_unshard_stream, self.state._unshard_stream
        else:
            streams = self.group.comm_ctx.all_gather_copy_in_stream, self.group.comm_ctx.all_gather_stream
        for stream in streams:
            stream.wait_stream(getattr(torch, device.type).current_stream())


def _has_max_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.max_norm is not None
