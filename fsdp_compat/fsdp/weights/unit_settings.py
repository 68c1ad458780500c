"""Gives the units of a copy the settings that their constructor does not take, or refuses the copy."""

from typing import Any, NoReturn

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.states import fsdp_version, param_groups

_OF_FSDP1 = (
    *("_gradient_predivide_factor", "_gradient_postdivide_factor", "_sync_gradients", "_device_mesh"),
    *("_state_dict_type", "_state_dict_config", "_optim_state_dict_config", "_ignored_buffer_names"),
)
_OF_FSDP2 = "_auto_reshard_after_forward", "is_last_backward", "manual_backward_finalization", "keep_unsharded_storage"
_PREFETCHED = "_states_to_forward_prefetch", "_states_to_backward_prefetch"
# The user's own code and buffers, which two models may not be able to share.
_HOOKS = "_comm_hook", "_all_reduce_hook", "_all_gather_output_fn", "_prepare_reduce_scatter_inputs"
_COLLECTIVES = "_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm"


def refuse(reason: str) -> NoReturn:
    raise FsdpCompatError(
        f"This sharded model cannot be copied: {reason}. Copy it before it is sharded, and shard the copy likewise."
    )


def copy_settings(states: dict[Any, Any], memo: dict[int, Any]) -> None:
    """`states` maps each unit's state to its copy's. `memo` has the copies of modules and ignored parameters."""
    for old, new in states.items():
        if fsdp_version(old) == 1:
            _check_hooks(old, new)
            _take(old, new, _OF_FSDP1)
            for name in ("_ignored_modules", "_ignored_params"):
                vars(new)[name] = {memo[id(ignored)] for ignored in vars(old)[name] if id(ignored) in memo}
            continue
        _take(old, new, _OF_FSDP2)
        _take(old._state_ctx, new._state_ctx, _OF_FSDP2)
        for name in vars(old).keys() & _PREFETCHED:
            vars(new)[name] = [states[target] for target in vars(old)[name] if target in states]
        if list(map(_arrangement, param_groups(old))) != list(map(_arrangement, param_groups(new))):
            refuse("a unit has its own placements, meshes or dtypes for parameters, or reshards to fewer ranks")
        for group, made in zip(param_groups(old), param_groups(new), strict=True):
            _copy_group(group, made)


def _copy_group(old: Any, new: Any) -> None:
    _check_hooks(old, new)
    # FSDPModule's setters leave their numbers and flags in public attributes, which differ by release.
    _take(old, new, [name for name, value in vars(old).items() if name[0] != "_" and isinstance(value, int | float)])
    for param, made in zip(old.fsdp_params, new.fsdp_params, strict=True):
        _take(param, made, _OF_FSDP2)


def _arrangement(group: Any) -> tuple[Any, ...]:
    params = [
        (p.sharded_param.device_mesh, p.sharded_param.placements, vars(p).get("mp_policy")) for p in group.fsdp_params
    ]
    return group._use_post_forward_mesh, params


def _check_hooks(old: Any, new: Any) -> None:
    ours, theirs = ([*map(vars(x).get, _HOOKS), *(type(vars(x).get(n)) for n in _COLLECTIVES)] for x in (old, new))
    if ours != theirs:
        refuse("a unit has a communication hook or collectives of its own")


def _take(old: Any, new: Any, names: Any) -> None:
    vars(new).update({name: vars(old)[name] for name in vars(old).keys() & names})
