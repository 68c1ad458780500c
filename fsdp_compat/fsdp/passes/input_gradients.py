"""Backward passes that reach no weight, as that of `autograd.grad`, and passes through the graph that one has made."""

import functools
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.param_groups import has_shards, has_whole_gradient, is_frozen
from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import ParamGroup, UnitState, stage_of
from fsdp_compat.fsdp.tensors import is_in_func_transform

_QUEUED = "_post_backward_callback_queued"  # an FSDP1 root lacks it until its first forward pass has ended


def makes_graph() -> bool:
    """Has the running backward pass `create_graph=True`? Those of torch.func are left to FSDP."""
    import torch

    return torch.is_grad_enabled() and not is_in_func_transform()


class NewGraph:
    """What one backward pass builds. A gradient can enter it only through a gradient that the pass has computed."""

    def __init__(self, on_entry: Callable[[Any], None]) -> None:
        from torch.autograd import Variable

        self._on_entry = on_entry
        self._hooks: dict[Any, Any] = {}  # by node of the old graph
        Variable._execution_engine.queue_callback(self._finish)

    def watch_from_here(self) -> None:
        """Hook the gradients that the pass will compute from its current node on."""
        import torch

        waiting = [torch._C._current_autograd_node()]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._hooks or not node.next_functions:
                continue
            if not self._hooks or torch._C._will_engine_execute_node(node):
                self._hooks[node] = node.register_hook(functools.partial(_hook_gradients, self._on_entry))
                waiting += [following for following, _ in node.next_functions]

    def _finish(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


def _hook_gradients(on_entry: Callable[[Any], None], gradients: tuple[Any, ...], _: Any) -> None:
    for gradient in gradients:
        if gradient is not None and gradient.grad_fn is not None:
            gradient.grad_fn.register_prehook(on_entry)


def has_begun_backward(root: UnitState) -> bool:
    """Under FSDP1. If not, nothing will tidy up after the running pass."""
    return vars(root).get(_QUEUED, False)


def awaits_backward(root: UnitState) -> bool:
    """Has this FSDP1 root's forward pass ended, with gradients? One without weights cannot tell."""
    return stage_of(root) == "IDLE" and (not root._handle or root._handle._needs_pre_backward_unshard)


def see_unusual_pass(kind: Any, original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the beginning of an FSDP1 unit's backward pass, for the model's handler of this class."""
    import torch

    model = vars(state).get(RECORD)
    is_rootless = model and state is not model.root and not vars(model.root).get(_QUEUED)
    if (is_rootless or torch.is_grad_enabled()) and (handler := kind.of(state)):
        handler.unit_begins(state)
    return original(state, *args, **kwargs)


def has_reached_weights(handles: list[ParamGroup]) -> bool:
    return any(stage_of(handle) == "BACKWARD_POST" and not is_frozen(handle) for handle in handles)


def reopen(state: UnitState) -> None:
    """Let an FSDP1 unit begin a backward pass again, if it has ended its part of this one."""
    if (handle := state._handle) and stage_of(handle) == "BACKWARD_POST":
        state._device_handle.synchronize()  # the beginning reads the gradient that is being reduced
        _make_idle(state)


def hooked_nodes(handle: ParamGroup) -> list[Any]:
    """List where the forward passes since the last backward pass add to the gradient. A cast gives each a new node."""
    first = getattr(handle.flat_param, "_post_backward_hook_state", ())[:-1]
    return [*first, *(node for node, _ in vars(handle)[RECORD].later_passes)] if first else []


def would_reduce_too_soon(handle: ParamGroup, earlier: list[Any]) -> bool:
    """Will the running pass go on to one of these nodes of earlier forward passes, after those that are hooked?"""
    import torch

    if not (hooked := hooked_nodes(handle)):
        return False
    try:
        return any(node not in hooked and torch._C._will_engine_execute_node(node) for node in earlier)
    except RuntimeError:  # torch refuses to tell of a leaf that `autograd.grad` is asked for
        return False


def unhook_reduction(handle: ParamGroup) -> None:
    if hooked := vars(handle.flat_param).pop("_post_backward_hook_state", None):
        hooked[-1].remove()


def reduce_now(state: UnitState) -> None:
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    if (handle := state._handle) and unreached([handle]) and handle.flat_param.grad is not None:
        _post_backward_hook(state, handle, None)


def unreached(handles: list[ParamGroup]) -> list[ParamGroup]:
    """List the trainable FSDP1 units whose backward pass has begun, and has not come to their weights."""
    found = []
    for handle in handles:
        if handle._training_state.name == "BACKWARD_PRE" and handle.flat_param.requires_grad:
            found.append(handle)
    return found


def keep_earlier_gradient(handle: ParamGroup) -> bool:
    """FSDP1 sets it aside as a pass begins, and hands it back only if that pass has added to it. Was there any?"""
    flat = handle.flat_param
    if flat.grad is not None or not hasattr(flat, "_saved_grad_shard"):
        return False
    flat._post_backward_called = True
    return True


def hand_back_gradient(handle: ParamGroup) -> bool:
    """As `keep_earlier_gradient`, where FSDP1 does not end the pass: under `no_sync`, and inside `forward`."""
    if had_gradient := keep_earlier_gradient(handle):
        handle.prepare_gradient_for_optim()
        handle.flat_param._post_backward_called = False
    return had_gradient


def finish_unless_whole(handle: ParamGroup) -> None:
    """Stands in for `prepare_gradient_for_optim`, which would drop or refuse what `no_sync` has summed up."""
    if not has_whole_gradient(handle):
        type(handle).prepare_gradient_for_optim(handle)


def back_to_forward(state: UnitState, frees: bool) -> bool:
    """Leave an FSDP1 unit as its forward pass did. Returns whether it had set an earlier gradient aside."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    _make_idle(state)
    if not (handle := state._handle):
        return False
    handle._needs_pre_backward_unshard = True
    _reshard(state, handle, frees and has_shards(handle))
    return hand_back_gradient(handle)


def _make_idle(state: Any) -> None:
    state.training_state = type(state.training_state).IDLE
    if handle := state._handle:
        handle._training_state = type(handle._training_state).IDLE
        handle._ran_pre_backward_hook = False
