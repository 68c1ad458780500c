"""Runs the parts of a forward or backward pass that FSDP has missed. Imports no torch at the top."""

import functools
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import ParamGroup, UnitState, fsdp_version, stage_of


def is_in_forward(state: UnitState) -> bool:
    return stage_of(state) in ("FORWARD", "FORWARD_BACKWARD")


def end_forward(state: UnitState, module: Module, args: Any, output: Any = None) -> None:
    """For a unit whose forward has raised, or is about to run a backward pass from this output."""
    if fsdp_version(state) == 2:
        getattr(state, "_modules_to_run_forward", set()).clear()
        state._post_forward(module, args, output)
    else:
        from torch.distributed.fsdp import _runtime_utils as runtime

        runtime._post_forward(state, state._handle, runtime._post_forward_reshard, module, None, output)


def backward_hook_of(handle: ParamGroup) -> Any:
    """What FSDP1 has hooked in the unit's first forward pass since the last backward pass, if anything."""
    return getattr(handle.flat_param, "_post_backward_hook_state", None)


def forget_later_passes(handle: ParamGroup) -> bool:
    """Call it in each forward pass, before FSDP1 hooks the unit. Returns whether the pass is itself a later one."""
    if not (record := vars(handle).get(RECORD)):
        return False
    if getattr(handle.flat_param, "_post_backward_hook_state", None):
        return True
    while record.later_passes:
        record.later_passes.pop()[1].remove()
    return False


def hook_later_pass(state: UnitState, handle: ParamGroup, on_reduce: Callable[[], object]) -> None:
    """If this forward pass has another autograd node than the first, reduce there when no earlier node will run."""
    import torch

    first, flat = backward_hook_of(handle), handle.flat_param
    if len(first) == 2 and flat.requires_grad and torch.is_grad_enabled():
        node = flat.expand_as(flat).grad_fn.next_functions[0][0]
        later = vars(handle)[RECORD].later_passes
        if node is not first[0] and not (later and node is later[-1][0]):
            hook = functools.partial(_reduce_if_last, state, handle, list(later), on_reduce)
            later.append((node, node.register_hook(hook)))


def _reduce_if_last(state: Any, handle: Any, before: list[Any], on_reduce: Callable[[], object], *unused: Any) -> None:
    import torch
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    first = backward_hook_of(handle)
    earlier = [first, *before]
    if first and not any(torch._C._will_engine_execute_node(node) for node, _ in earlier):
        on_reduce()
        _post_backward_hook(state, handle, *unused)
