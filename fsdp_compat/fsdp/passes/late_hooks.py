"""Begins a unit's backward pass when a gradient enters it elsewhere than at the outputs that FSDP has hooked."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.param_groups import has_shards, is_gathered
from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import GATHERING, ParamGroup, UnitState, fsdp_version, modules_of, param_groups, stage_of
from fsdp_compat.fsdp.tensors import is_compiling, is_in_backward, is_in_func_transform

SECOND_BACKWARD = "second-backward"
# torch counts its hooks from 0. A key that changed with each pass would make torch.compile start over.
_FEATURE_HOOK = -1
_EDITS = operator.attrgetter("_version")


def tensors_in(value: Any, objects: bool = False, depth: int = 6) -> list[Any]:
    """List those that need a gradient, in any container. With `objects`, also in the attributes of other things."""
    import torch

    found, level = [], [value]
    for _ in range(depth + 1):
        items, level = level, []
        for item in items:
            if isinstance(item, torch.Tensor):
                if item.grad_fn is not None:
                    found.append(item)
            elif isinstance(item, Mapping):
                level += item.values()
            elif isinstance(item, list | tuple | set):
                level.extend(item)  # `+=` would call the `__radd__` of a tuple's subclass
            elif not isinstance(item, torch.nn.Module | type) and (objects or dataclasses.is_dataclass(item)):
                level += getattr(item, "__dict__", {}).values()
        if not level:
            break
    return found


def hook_missed_outputs(state: UnitState, output: Any, patch_id: str) -> None:
    """Call it when FSDP has hooked the outputs that it finds."""
    import torch

    if is_compiling() or not torch.is_grad_enabled() or GATHERING in vars(state):
        return
    # A cache among the outputs holds other units' tensors, so objects are entered only if there is nothing else.
    for tensor in tensors_in(output) or tensors_in(output, objects=True):
        is_view = not tensor.is_nested and tensor._base is not None and tensor._base.grad_fn is not None
        if (is_view or not tensor._backward_hooks) and not is_in_backward():
            states = states_around(modules_of(state)[0])
            if not tensor._backward_hooks:
                begin_backward_at(tensor, states, patch_id)
            if is_view and not is_in_func_transform():  # which forbid setting `data`
                _begin_backward_if_edited(tensor, states, patch_id)


def begin_backward_at(tensor: Tensor, states: list[UnitState], patch_id: str) -> None:
    """For those of these units, outermost first, whose backward pass has not begun when the gradient goes on into them.

    A hook on the tensor itself would also fire where `autograd.grad` stops.
    """
    tensor.grad_fn.register_prehook(functools.partial(begin_if_idle, states, patch_id))


def resume_backward_at(tensor: Tensor, states: list[UnitState], patch_id: str) -> None:
    """FSDP2 reduces a unit once its inputs have their gradient, which is too early if its own weights made them."""

    def resume(gradients: Any) -> None:
        for state in states:
            if any(stage_of(group) == "POST_BACKWARD" for group in param_groups(state)):
                begin(state, patch_id, gradients)

    tensor.grad_fn.register_prehook(resume)


def _begin_backward_if_edited(view: Any, states: list[UnitState], patch_id: str) -> None:
    """An in-place operation on a view takes it and its hooks out of the graph. The gradient still reaches its base."""
    counter = view.detach()  # shares the count of edits
    counter.data = counter.new_empty(0)
    view._base.grad_fn.register_prehook(
        functools.partial(_begin_if_edited, states, patch_id, counter, counter._version)
    )


def precede_forward_hooks(modules: list[Module], hook: Callable[..., None]) -> list[Any]:
    """On those modules that have any. Returns what to hand to `remove_hooks`."""
    tables = [module._forward_hooks for module in modules if module._forward_hooks]
    for table in tables:
        table[_FEATURE_HOOK] = hook
        table.move_to_end(_FEATURE_HOOK, last=False)
    return tables


def remove_hooks(tables: list[Any]) -> None:
    for table in tables:
        table.pop(_FEATURE_HOOK, None)


def keep_pass(original: Original, state: Any, module: Module, handle: Any, *args: Any, **kwargs: Any) -> Any:
    """This wraps the beginning of an FSDP1 unit's backward pass, and puts back what an earlier one has dropped.

    FSDP1 drops its hook and its views at the end of a backward pass, so they are kept until the next forward pass.
    """
    if handle and (record := vars(handle).get(RECORD)) and handle._training_state.name == "IDLE":
        flat = handle.flat_param
        try:
            edits = sum(map(_EDITS, flat._params or ()))
        except RuntimeError:  # made in inference mode
            edits = 0
        if record.last_pass is not None and not handle._ran_pre_backward_hook:
            if edits != record.edits and has_shards(handle):  # autograd knows only the versions of the gathered copy
                raise FsdpCompatError(
                    "The weights have changed since this graph's first backward pass, so a second would give wrong "
                    "gradients. Call both before optimizer.step(), or run the model again."
                )
            say = note if has_shards(handle) else announce
            say(SECOND_BACKWARD, "a second backward pass gathers and reduces as the first did")
            _restore_pass(state, handle, *record.last_pass)
        record.last_pass = getattr(flat, "_post_backward_hook_state", ())[:-1], list(flat._tensors or ())
        record.edits = edits
    return original(state, module, handle, *args, **kwargs)


def forget_pass(original: Original, state: Any, handle: Any) -> None:
    """This wraps the function with which FSDP1 hooks a unit in each forward pass."""
    if handle and (record := vars(handle).get(RECORD)):
        record.last_pass = None
    original(state, handle)


def _restore_pass(state: UnitState, handle: ParamGroup, nodes: tuple[Any, ...], views: list[Any]) -> None:
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    flat, handle._needs_pre_backward_unshard = handle.flat_param, True
    if views:
        flat._tensors[:] = views
    if nodes and not hasattr(flat, "_post_backward_hook_state"):
        hook = nodes[0].register_hook(functools.partial(_post_backward_hook, state, handle))
        flat._post_backward_hook_state = nodes[0], hook


def begin_if_idle(states: list[UnitState], patch_id: str, gradients: Any) -> None:
    idle = [state for state in states if stage_of(state) == "IDLE"]
    is_whole = all(is_gathered(group) for state in idle for group in param_groups(state))
    if idle and (not is_whole or _accumulates()):  # otherwise there is nothing to gather or reduce
        for state in idle:
            begin(state, patch_id, gradients)


def _begin_if_edited(states: list[UnitState], patch_id: str, counter: Any, edits: int, gradients: Any) -> None:
    if counter._version != edits:
        begin_if_idle(states[:-1], patch_id, gradients)
        begin(states[-1], patch_id, gradients)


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


def begin(state: UnitState, patch_id: str, gradients: Any) -> None:
    """Begin the unit's backward pass now. Under FSDP1 the root must be the first."""
    note(patch_id, "a unit's backward pass begins where the gradient enters it")
    if fsdp_version(state) == 2:
        state._pre_backward(gradients[0])
    elif stage_of(state) == "IDLE":
        from torch.distributed.fsdp import _runtime_utils as runtime

        if state._handle:
            state._handle._needs_pre_backward_unshard = True
        runtime._pre_backward_hook(state, state, state._handle, gradients[0])
