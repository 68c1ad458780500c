"""A whole training step that runs inside the forward pass of FSDP1's root."""

from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.fsdp.param_groups import has_whole_gradient
from fsdp_compat.fsdp.passes.unfinished import backward_hook_of, end_forward
from fsdp_compat.fsdp.states import ParamGroup, UnitState


def end_forward_at(root: UnitState, loss: Tensor) -> None:
    """The end of a forward pass hands the root's parameters their last gradients, although they have been dropped."""
    dropped = [param for handle in root._all_handles for param in handle.flat_param._params or () if param.grad is None]
    end_forward(root, root, None, loss)
    for param in dropped:
        param.grad = None


def take_in_changes(handle: ParamGroup) -> None:
    """FSDP1 looks for frozen parameters and dropped gradients as the root's pass begins, which was too early."""
    handle._reset_flat_param_grad_info_if_needed()
    flat = handle.flat_param
    if not flat.requires_grad and len(backward_hook_of(handle) or ()) == 2:
        vars(flat).pop("_post_backward_hook_state")[-1].remove()
    if flat._params and flat.grad is not None and not has_whole_gradient(handle):
        for param, place in zip(flat._params, flat._shard_param_infos, strict=True):
            if place.in_shard and param.grad is None:
                flat.grad.narrow(0, place.offset_in_shard, place.numel_in_shard).zero_()


def parameters_behind_views(root: UnitState, module: Module) -> list[Any]:
    """List the module's original parameters that `parameters()` does not give, as a pass has put views there."""
    inside, found = set(module.modules()), []
    for flat in (handle.flat_param for handle in root._all_handles):
        for param, (name, holder, _) in zip(flat._params or (), flat._param_infos, strict=False):
            if holder in inside and holder._parameters.get(name) is not param:
                found.append(param)
    return found
