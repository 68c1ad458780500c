"""Reads and completes the gradients of FSDP2's parameter groups, on every torch that has them."""

from typing import Any

from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import ParamGroup, stage_of
from fsdp_compat.fsdp.tensors import is_in_func_transform

# Older torch accumulates in the reduce dtype, beside the parameter. Since 2.15 the name is a mere property.
_WIDENED = "unsharded_accumulated_grad"


def name_of(group: Any) -> str:
    return group._module_fqn or ""


def parameter_name(param: Any) -> str:
    return param._param_fqn or ""


def trained_sizes(group: Any) -> list[int]:
    return [param._orig_size.numel() * param.sharded_param.requires_grad for param in group.fsdp_params]


def has_run(param: Any) -> bool:
    return hasattr(param, "_unsharded_param")


def stray_gradients(group: Any) -> list[tuple[str, Any]]:
    """List by name the shards without a gradient whose copies have one, unless the user delays its reduction."""
    if not group.reduce_grads or vars(group)[RECORD].owes_reduction:
        return []
    with_gradient = [param for param in group.fsdp_params if has_run(param) and param._unsharded_param.grad is not None]
    return [(parameter_name(param), param.sharded_param) for param in with_gradient if param.sharded_param.grad is None]


def has_partial_sum(group: Any) -> bool:
    """Do earlier reductions within the replica wait to be added to the next?"""
    return group._partial_reduce_output is not None


def has_own_divisor(group: Any) -> bool:
    """Has the user told FSDP2 to divide by something other than the number of ranks?"""
    factor = vars(group).get("gradient_divide_factor")
    return factor not in (None, group.mesh_info.mesh.size()) or vars(group).get("reduce_scatter_reduce_op") is not None


def fills_own_gaps(group: ParamGroup) -> bool:
    """Has the user told FSDP2 to reduce zeros for the parameters that a rank did not use?"""
    return getattr(group, "reduce_scatter_unused_params", False)


def reduces_across_replicas(group: ParamGroup) -> bool:
    return group.all_reduce_grads


def all_reduce_fully(groups: list[ParamGroup]) -> bool:
    """Does every one of them reduce in this pass, within its replica and across the replicas?"""
    return all(group.reduce_grads and group.all_reduce_grads for group in groups)


def will_reduce(group: Any) -> bool:
    """Would `post_backward` hold a collective, with the gradients as they are?"""
    if not group.reduce_grads:
        return False
    adds_zeros = fills_own_gaps(group)
    wholes = ((param, param._unsharded_param) for param in group.fsdp_params if has_run(param))
    return any(
        whole.grad is not None or _is_widened(param) or (adds_zeros and whole.requires_grad) for param, whole in wholes
    )


def missing_gradients(group: Any) -> set[int] | None:
    """Find where this rank has no gradient, ahead of `post_backward`. It is None if no reduction will follow."""
    record = vars(group)[RECORD]
    took_part = group._training_state.name == "PRE_BACKWARD" or record.owes_reduction
    missing, present = set(), False
    for position, param in enumerate(group.fsdp_params):
        whole = getattr(param, "_unsharded_param", None)
        if (whole is not None and whole.grad is not None) or _is_widened(param):
            present = True
        elif whole is not None and whole.requires_grad:
            missing.add(position)
    if not present and (not (took_part and missing) or is_in_func_transform()):  # which gives no weight a gradient
        return None
    record.owes_reduction = True  # until `give_zeros` has made the reduction ready
    return missing if group.reduce_grads else None


def give_zeros(group: Any, positions: set[int]) -> None:
    import torch

    vars(group)[RECORD].owes_reduction = not group.all_reduce_grads
    for position in positions:
        whole = group.fsdp_params[position]._unsharded_param
        whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))
    fresh = [param for param in group.fsdp_params if vars(param).get(_WIDENED) is None]
    if len(fresh) < len(group.fsdp_params):  # older torch refuses a mix of widened and fresh gradients
        for param in fresh:
            param.to_accumulated_grad_if_needed()


def complete_gradients(group: Any) -> bool:
    """Put zeros where this rank has no gradient, and return whether a reduction will follow."""
    missing = missing_gradients(group)
    if missing is not None:
        give_zeros(group, missing)
        vars(group)[RECORD].zeros.update(missing)
    return missing is not None


def reduce_remaining(groups: list[ParamGroup]) -> None:
    """Start the reductions that torch would leave to the end of the backward pass."""
    for group in groups:
        if stage_of(group) != "POST_BACKWARD" and missing_gradients(group) is not None:
            group.post_backward()


def take_back_zeros(group: Any) -> None:
    """Undo `complete_gradients`, for a caller that will choose which positions to fill."""
    zeros = vars(group)[RECORD].zeros
    while zeros:
        param = group.fsdp_params[zeros.pop()]
        param._unsharded_param.grad = None
        if _is_widened(param):
            param.unsharded_accumulated_grad = None


def _is_widened(param: Any) -> bool:
    return vars(param).get(_WIDENED) is not None
