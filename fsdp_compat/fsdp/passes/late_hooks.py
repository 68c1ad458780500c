"""Begins a unit's backward pass when a gradient enters it elsewhere than at the outputs that FSDP has hooked."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.param_groups import is_gathered
from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, param_groups, stage_of

_LAST_PASS = "_fsdp_compat_last_pass"
# torch counts its hooks from 0. A key that changed with each pass would make torch.compile start over.
_FEATURE_HOOK = -1


def tensors_in(value: Any, objects: bool = False, depth: int = 6) -> Iterator[Any]:
    """Those that need a gradient, in any container. With `objects`, also in the attributes of other things."""
    import torch

    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None:
            yield value
    elif value is not None and depth and not isinstance(value, torch.nn.Module | type):
        inside: Any = ()
        if isinstance(value, Mapping | list | tuple | set):
            inside = value.values() if isinstance(value, Mapping) else value
        elif objects or dataclasses.is_dataclass(value):
            inside = getattr(value, "__dict__", {}).values()
        for item in inside:
            yield from tensors_in(item, objects, depth - 1)


def begin_backward_at(tensor: Any, states: list[UnitState], patch_id: str) -> None:
    """For those of these units, outermost first, whose backward pass has not begun when the gradient goes on into them.

    A hook on the tensor itself would also fire where `autograd.grad` stops.
    """
    tensor.grad_fn.register_prehook(functools.partial(_begin_if_idle, states, patch_id))


def begin_backward_if_edited(view: Any, states: list[UnitState], patch_id: str) -> None:
    """An in-place operation on a view takes it and its hooks out of the graph. The gradient still reaches its base."""
    counter = view.detach()  # shares the count of edits
    counter.data = counter.new_empty(0)
    view._base.grad_fn.register_prehook(
        functools.partial(_begin_if_edited, states, patch_id, counter, counter._version)
    )


def precede_forward_hooks(modules: list[Any], hook: Callable[..., None]) -> list[Any]:
    """On those modules that have any. Returns what to hand to `remove_hooks`."""
    tables = [module._forward_hooks for module in modules if module._forward_hooks]
    for table in tables:
        table[_FEATURE_HOOK] = hook
        table.move_to_end(_FEATURE_HOOK, last=False)
    return tables


def remove_hooks(tables: list[Any]) -> None:
    for table in tables:
        table.pop(_FEATURE_HOOK, None)


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def is_view(tensor: Any) -> bool:
    return not tensor.is_nested and tensor._base is not None and tensor._base.grad_fn is not None


def remember_pass(handle: ParamGroup) -> None:
    """FSDP1 drops its hook and its views at the end of a backward pass."""
    flat = handle.flat_param
    vars(handle)[_LAST_PASS] = getattr(flat, "_post_backward_hook_state", ())[:-1], list(flat._tensors or ())


def forget_pass(handle: ParamGroup) -> None:
    vars(handle).pop(_LAST_PASS, None)


def has_passed(handle: ParamGroup) -> bool:
    """Has a backward pass ended since the unit's last forward pass?"""
    return _LAST_PASS in vars(handle) and stage_of(handle) == "IDLE" and not handle._ran_pre_backward_hook


def restore_pass(state: UnitState, handle: ParamGroup) -> None:
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    flat, (nodes, views) = handle.flat_param, vars(handle)[_LAST_PASS]
    handle._needs_pre_backward_unshard = True
    if views:
        flat._tensors[:] = views
    for node in nodes if not hasattr(flat, "_post_backward_hook_state") else ():
        flat._post_backward_hook_state = node, node.register_hook(functools.partial(_post_backward_hook, state, handle))


def _begin_if_idle(states: list[UnitState], patch_id: str, gradients: Any) -> None:
    idle = [state for state in states if stage_of(state) == "IDLE"]
    is_whole = all(is_gathered(group) for state in idle for group in param_groups(state))
    if idle and (not is_whole or _accumulates()):  # otherwise there is nothing to gather or reduce
        for state in idle:
            _begin(state, patch_id, gradients)


def _begin_if_edited(states: list[UnitState], patch_id: str, counter: Any, edits: int, gradients: Any) -> None:
    if counter._version != edits:
        _begin_if_idle(states[:-1], patch_id, gradients)
        _begin(states[-1], patch_id, gradients)


def _accumulates() -> bool:
    """Will the running backward pass add to a `.grad` beyond the current node? That of `autograd.grad` does not."""
    import torch

    waiting = [torch._C._current_autograd_node()]
    seen: set[Any] = set()
    while waiting:
        fresh = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= fresh
        try:
            running = list(filter(torch._C._will_engine_execute_node, fresh))
        except RuntimeError:  # torch refuses to tell of a leaf that `autograd.grad` is asked for
            return False
        if any(not node.next_functions for node in running):
            return True
        waiting += running
    return False


def _begin(state: UnitState, patch_id: str, gradients: Any) -> None:
    note(patch_id, "a unit's backward pass begins where the gradient enters it")
    if fsdp_version(state) == 2:
        state._pre_backward(gradients[0])
    elif stage_of(state) == "IDLE":
        from torch.distributed.fsdp import _runtime_utils as runtime

        if state._handle:
            state._handle._needs_pre_backward_unshard = True
        runtime._pre_backward_hook(state, state, state._handle, gradients[0])
