"""Reads and completes the gradients of FSDP2's parameter groups, on every torch that has them."""

from typing import Any

_FILLED = "_fsdp_compat_filled"
_OWED = "_fsdp_compat_owed"


def modules_of(owner: Any) -> tuple[Any, ...]:
    """The modules of a state or of a parameter group. Before torch 2.5 each had a single one."""
    notes = vars(owner)
    return notes.get("_modules") or notes.get("modules") or (notes.get("_module", notes.get("module")),)


def complete_gradients(group: Any) -> bool:
    """Before `post_backward`, put zeros where this rank has no gradient. Returns whether a reduction will follow."""
    notes = vars(group)
    took_part = group._training_state.name == "PRE_BACKWARD" or notes.get(_OWED, False)
    missing, present, widened = [], False, False
    for position, param in enumerate(group.fsdp_params):
        whole = getattr(param, "_unsharded_param", None)
        if vars(param).get("unsharded_accumulated_grad") is not None:  # a mere property since torch 2.15
            present = widened = True
        elif whole is not None and whole.grad is not None:
            present = True
        elif whole is not None and whole.requires_grad:
            missing.append(position)
    if not present and not (took_part and missing):
        return False
    notes[_OWED] = not (group.reduce_grads and group.all_reduce_grads)
    if not group.reduce_grads:
        return False
    for position in missing:
        _give_zeros(group.fsdp_params[position]._unsharded_param)
        notes.setdefault(_FILLED, set()).add(position)
    if widened:  # older torch accumulates in the reduce dtype, and refuses a mix of that and fresh gradients
        for param in group.fsdp_params:
            if param.unsharded_accumulated_grad is None:
                param.to_accumulated_grad_if_needed()
    return True


def take_filled(group: Any) -> set[int]:
    """The positions that `complete_gradients` has filled since the last call."""
    return vars(group).pop(_FILLED, set())


def _give_zeros(whole: Any) -> None:
    import torch

    whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))
