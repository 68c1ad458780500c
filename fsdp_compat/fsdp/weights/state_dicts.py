"""Makes up for what FSDP1's state-dict hooks do not expect: a call inside the wrapper, and keys that are left out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, _state_dict_utils

from fsdp_compat.fsdp.states import is_in_use, stage_of
from fsdp_compat.fsdp.units import FLAT_PARAMETER, inner, is_fsdp1, units

State = dict[str, Any]
_WRAPPED = "_fsdp_wrapped_module."


def gathers_all_but_root(wrapper: Any) -> bool:
    """Will `state_dict` of the module inside gather other units among the same ranks, and leave this one's slices?"""
    if not _gathers_for_state_dict(wrapper) or is_in_use(wrapper):
        return False
    others = [unit for unit in units(inner(wrapper)) if is_fsdp1(unit) and _gathers_for_state_dict(unit)]
    return any(unit.process_group is wrapper.process_group for unit in others)


def _gathers_for_state_dict(unit: Any) -> bool:
    has_shards = unit._handle is not None and unit._handle.uses_sharded_strategy
    return has_shards and stage_of(unit._handle) == "IDLE" and unit._state_dict_type is StateDictType.FULL_STATE_DICT


@contextlib.contextmanager
def own_weights_gathered(unit: Any) -> Iterator[None]:
    """Gather them on the ranks that the unit's settings for a full state dict name."""
    rank0_only = unit._state_dict_config.rank0_only
    with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False, rank0_only=rank0_only):
        yield


def copy_views(state: State, unit: Any) -> None:
    """Replace each view of the unit's gathered weights, which are about to be freed, by a copy."""
    flat = unit._handle.flat_param
    address, device = flat.untyped_storage().data_ptr(), "cpu" if unit._state_dict_config.offload_to_cpu else None
    for key, value in state.items():
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if is_plain and value.untyped_storage().data_ptr() == address:
            state[key] = value.detach().to(device or value.device, copy=True)


def keys_left_out(module: Any, unit: Any, state: State, prefix: str) -> list[str]:
    """List the keys that the hook after the unit's `state_dict` is about to fail on."""
    if not state or unit._handle is None:
        return []
    is_bystander = getattr(unit._state_dict_config, "rank0_only", False) and unit.rank != 0
    if is_bystander and not unit._use_orig_params:
        names = [FLAT_PARAMETER]
    else:
        names = [name for name, _, _ in _state_dict_utils._param_name_infos(module, unit)]
    return [prefix + name for name in names if prefix + _WRAPPED + name not in state and prefix + name not in state]


@contextlib.contextmanager
def standing_in(state: State, keys: list[str], hook: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Give these keys a blank for the length of the block, and yield a hook for each parameter that skips them."""
    blanks = dict.fromkeys(keys)

    def for_the_others(state: State, prefix: str, key: str) -> None:
        if key not in blanks:
            hook(state, prefix, key)

    state.update(blanks)
    yield for_the_others
    for key in keys:
        state.pop(key, None)
