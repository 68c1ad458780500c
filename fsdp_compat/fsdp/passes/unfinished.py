"""Runs the parts of a forward or backward pass that FSDP has missed. Imports no torch at the top."""

import functools
from collections.abc import Callable
from typing import Any

from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, stage_of

_NODES = "_fsdp_compat_nodes"  # each later pass's node and hook, since the last backward pass


def is_in_forward(state: UnitState) -> bool:
    return stage_of(state) in ("FORWARD", "FORWARD_BACKWARD")


def end_forward(state: UnitState, module: Any, args: Any) -> None:
    """For a unit whose forward has raised."""
    if fsdp_version(state) == 2:
        getattr(state, "_modules_to_run_forward", set()).clear()
        state._post_forward(module, args, None)
    else:
        from torch.distributed.fsdp import _runtime_utils as runtime

        runtime._post_forward(state, state._handle, runtime._post_forward_reshard, module, None, None)


def backward_hook_of(handle: ParamGroup) -> Any:
    """What FSDP1 has hooked in the unit's first forward pass since the last backward pass, if anything."""
    return getattr(handle.flat_param, "_post_backward_hook_state", None)


def hook_later_pass(state: UnitState, handle: ParamGroup, on_reduce: Callable[[], object]) -> None:
    """If this forward pass has another autograd node than the first, reduce there when no earlier node will run."""
    import torch

    first, flat = backward_hook_of(handle), handle.flat_param
    if len(first) == 2 and flat.requires_grad and torch.is_grad_enabled():
        node = flat.expand_as(flat).grad_fn.next_functions[0][0]
        later = vars(handle).setdefault(_NODES, [])
        if node is not first[0] and not (later and node is later[-1][0]):
            hook = functools.partial(_reduce_if_last, state, handle, len(later), on_reduce)
            later.append((node, node.register_hook(hook)))


def forget_later_passes(handle: ParamGroup) -> None:
    for _, hook in vars(handle).pop(_NODES, ()):
        hook.remove()


def _reduce_if_last(state: Any, handle: Any, position: int, on_reduce: Callable[[], object], *unused: Any) -> None:
    import torch
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    first = backward_hook_of(handle)
    earlier = [first, *vars(handle)[_NODES][:position]]
    if first and not any(torch._C._will_engine_execute_node(node) for node, _ in earlier):
        on_reduce()
        _post_backward_hook(state, handle, *unused)
