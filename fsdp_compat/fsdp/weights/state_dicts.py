"""Lets FSDP1's state-dict hooks pass over the keys that a module has left out."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import _state_dict_utils

from fsdp_compat.fsdp.units import FLAT_PARAMETER, is_fsdp1, units
from fsdp_compat.fsdp.weights.local_shards import shards_of_flat

State = dict[str, Any]
_WRAPPED = "_fsdp_wrapped_module."


def is_safe_to_accept(state: State, unit: Any) -> bool:
    """Is there a tensor for each trained weight in the unit, and no container that might hide a view of one?"""
    if _is_bystander(unit):
        return True
    if not all(isinstance(value, torch.Tensor | str | int | float | None) for value in state.values()):
        return False
    flats = [inside._handle.flat_param for inside in units(unit) if is_fsdp1(inside) and inside._handle]
    trained = [shard for flat in flats for shard in shards_of_flat(flat) if shard.parameter.requires_grad]
    saved = Counter(tuple(value.shape) for value in state.values() if isinstance(value, torch.Tensor))
    return Counter(shape for shard in trained for shape in shard.whole_shapes) <= saved


def _is_bystander(unit: Any) -> bool:
    return getattr(unit._state_dict_config, "rank0_only", False) and unit.rank != 0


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
    if _is_bystander(unit) and not unit._use_orig_params:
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
