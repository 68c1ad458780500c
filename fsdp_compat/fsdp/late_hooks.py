"""Begins a unit's backward pass when a gradient enters it elsewhere than at the outputs that FSDP has hooked."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, stage_of

_LAST_PASS = "_fsdp_compat_last_pass"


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


def begin_backward_at(tensor: Any, states: list[UnitState]) -> None:
    """For those of these units, outermost first, whose backward pass has not begun when the gradient arrives."""
    _register(tensor, functools.partial(_begin_if_idle, states))


def begin_backward_if_edited(view: Any, states: list[UnitState]) -> None:
    """An in-place operation on a view takes it and its hooks out of the graph. The gradient still reaches its base."""
    counter = view.detach()  # shares the count of edits
    counter.data = counter.new_empty(0)
    _register(view._base, functools.partial(_begin_if_edited, states, counter, counter._version))


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def is_view(tensor: Any) -> bool:
    return tensor._base is not None and tensor._base.grad_fn is not None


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


def _register(tensor: Any, hook: Any) -> None:
    from torch.utils.hooks import unserializable_hook

    tensor.register_hook(unserializable_hook(hook))


def _begin_if_idle(states: list[UnitState], gradient: Any) -> None:
    for state in states:
        if stage_of(state) == "IDLE":
            _begin(state, gradient)


def _begin_if_edited(states: list[UnitState], counter: Any, edits: int, gradient: Any) -> None:
    if counter._version != edits:
        _begin_if_idle(states[:-1], gradient)
        _begin(states[-1], gradient)


def _begin(state: UnitState, gradient: Any) -> None:
    if fsdp_version(state) == 2:
        state._pre_backward(gradient)
    elif stage_of(state) == "IDLE":
        from torch.distributed.fsdp import _runtime_utils as runtime

        if state._handle:
            state._handle._needs_pre_backward_unshard = True
        runtime._pre_backward_hook(state, state, state._handle, gradient)
