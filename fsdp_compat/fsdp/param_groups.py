"""Whether a group of parameters is gathered, what it holds, and resharding it. Imports no torch."""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.quantized import is_4bit, is_packed
from fsdp_compat.fsdp.states import ParamGroup, UnitState, param_groups, stage_of, state_of
from fsdp_compat.fsdp.tensors import local_part, version_of
from fsdp_compat.fsdp.units import is_fsdp1, is_fsdp2, units

KEEP_EDITS = "_fsdp_compat_keep_edits"  # on a group whose gathered copy the user may have edited
_WHOLE = "_full_param_padded", "_full_prec_full_param_padded"  # where FSDP1 gathers to


def has_shards(group: ParamGroup) -> bool:
    return not _is_handle(group) or group.uses_sharded_strategy


def holds_whole_weights(fsdp1_unit: Any) -> bool:
    return fsdp1_unit.sharding_strategy.name == "NO_SHARD" or stage_of(fsdp1_unit) == "SUMMON_FULL_PARAMS"


def is_frozen(handle: ParamGroup) -> bool:
    return not handle.flat_param.requires_grad


def has_frozen(handles: list[ParamGroup]) -> bool:
    return False in [handle.flat_param.requires_grad for handle in handles]


def has_whole_gradient(handle: ParamGroup) -> bool:
    """As FSDP1's `no_sync` leaves it: this rank's own, and not reduced."""
    flat = handle.flat_param
    return flat.grad is not None and flat.grad.shape == flat._unpadded_unsharded_size != flat._sharded_size


def is_gathered(group: ParamGroup) -> bool:
    """So that a pass would not gather it. FSDP1's own `needs_unshard` frees storage as it answers."""
    if not _is_handle(group):
        return not group.is_sharded
    is_exact = group._force_full_precision and group._uses_param_mixed_precision
    return not has_shards(group) or _is_allocated(group, _WHOLE[is_exact])


def is_resting(group: ParamGroup) -> bool:
    """Is it gathered from shards, in any precision, and not in use?"""
    if group._training_state.name != "IDLE":
        return False
    if "flat_param" not in vars(group):
        return not group.is_sharded
    for name in _WHOLE:
        whole = getattr(group.flat_param, name, None)
        if whole is not None and whole.untyped_storage().nbytes():
            return True
    return False


def is_freed_by_forward(group: ParamGroup) -> bool:
    """Under FSDP2. Is it whole now, and no longer once its unit's forward pass has ended?"""
    return group.is_unsharded and group._reshard_after_forward


def shards_of(group: ParamGroup) -> list[Any]:
    """The parameters that an optimizer holds."""
    if "flat_param" in vars(group):
        return group.flat_param._params or [group.flat_param]
    return [parameter.sharded_param for parameter in group.fsdp_params]


def versions_of(group: ParamGroup) -> list[tuple[int | None, ...]]:
    """Changes when a shard is replaced, or edited in place other than through `.data`."""
    return [(id(shard), version_of(shard), version_of(local_part(shard))) for shard in shards_of(group)]


def has_replaced_shard(group: ParamGroup) -> bool:
    """Was one of FSDP1's original parameters given new `.data`? Only a rank that holds a part of it can tell."""
    if not _is_handle(group) or not group._use_orig_params or group._skipped_use_sharded_views or not is_resting(group):
        return False
    home = group.flat_param._local_shard.untyped_storage().data_ptr()
    return any(shard.numel() and shard.untyped_storage().data_ptr() != home for shard in shards_of(group))


def matches_copies(handle: ParamGroup) -> bool:
    """Would this rank add to a new gather just what FSDP1's copies hold? The host waits for the device."""
    if has_replaced_shard(handle):
        handle._writeback_orig_params()
    flat = handle.flat_param
    copies = [getattr(flat, name) for name in _WHOLE if _is_allocated(handle, name)]
    return all(copy.chunk(handle.world_size)[handle.rank].equal(flat._local_shard.to(copy)) for copy in copies)


def is_for_inference_only(state: UnitState) -> bool:
    """Was this FSDP1 unit, or the first with parameters in it, sharded in inference mode?"""
    handle = state._handle or next((unit._handle for unit in units(state) if is_fsdp1(unit) and unit._handle), None)
    return handle is not None and version_of(handle.flat_param) is None


def copies_of(group: ParamGroup) -> list[tuple[Any, Any]]:
    """Each parameter that FSDP2 has gathered, with its shard."""
    is_whole = not _is_handle(group) and group.is_unsharded
    return [(param._unsharded_param, param.sharded_param) for param in group.fsdp_params] if is_whole else []


def stand_ins_of(group: ParamGroup) -> list[tuple[Any, Any]]:
    """Each parameter that FSDP2 puts on a module in a shard's place, gathered or freed by now, with that shard."""
    names = "_unsharded_param", "_sharded_post_forward_param"
    if not group.fsdp_params or names[0] not in vars(group.fsdp_params[0]):  # it has never been gathered
        return []
    found = ((vars(param).get(name), param.sharded_param) for param in group.fsdp_params for name in names)
    return [(stand_in, shard) for stand_in, shard in found if stand_in is not None]


def flat_shards(handle: ParamGroup) -> list[Any]:
    """FSDP1's flat parameter, and the original ones that are views of it."""
    return [handle.flat_param, *(handle.flat_param._params or ())]


def holders_of(group: ParamGroup) -> list[tuple[Any, str]]:
    """The modules whose parameters the group has sharded, each with the parameter's name."""
    if not _is_handle(group):
        infos = [param._module_info for param in group.fsdp_params]
        shared = [pair for info in infos for pair in zip(info.shared_modules, info.shared_param_names, strict=True)]
        return [*((info.module, info.param_name) for info in infos), *shared]
    flat = group.flat_param
    return [(info.module, info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)]


def keeps_original_parameters(handle: ParamGroup) -> bool:
    return handle._use_orig_params


def computes_in_lower_precision(handle: ParamGroup) -> bool:
    return handle._uses_param_mixed_precision


def whole_shape(handle: ParamGroup, position: int) -> Any:
    return handle.flat_param._shapes[position]


def holds_packed(param: Any) -> bool:
    """Does this parameter of an FSDP2 group hold quantized weights?"""
    return is_packed(param._module_info.module, param._module_info.param_name)


def is_rewrapped(handle: ParamGroup) -> bool:
    """Does an FSDP1 unit, gathered between its forward and backward passes, hold a 4-bit layer?"""
    return handle._skipped_use_sharded_views and any(is_4bit(info.module) for info in handle.flat_param._param_infos)


def own_size(unit: Any) -> int:
    """The whole size of a unit's parameters, which is the same on every rank."""
    handle = vars(unit).get("_handle")
    if handle is not None:
        return handle.flat_param._unpadded_unsharded_size.numel()
    return sum(param.numel() for param in unit.parameters())


def shard_behind(root: Any, module: Module, name: str) -> Any:
    """What the optimizer trains for this parameter of a module."""
    for unit in units(root):
        for group in param_groups(state_of(unit)):
            if is_fsdp2(unit):
                for param in group.fsdp_params:
                    if not group.is_sharded and param.unsharded_param is getattr(module, name):
                        return param.sharded_param
            elif group.flat_param._params is None and (module, name) in holders_of(group):
                return group.flat_param
    return getattr(module, name)


def gather(group: ParamGroup) -> None:
    """Under FSDP2. A collective, unless the group is gathered."""
    if not group.is_unsharded:
        group.unshard()
        group.wait_for_unshard()


def reshard(group: ParamGroup) -> None:
    if _is_handle(group):
        if has_replaced_shard(group):  # resharding points it at the flat parameter again
            group._writeback_orig_params()
        group.reshard(True)
        group._prefetched = False
        if _is_allocated(group, _WHOLE[1]):  # by an evaluation in full precision
            group.flat_param._full_prec_full_param_padded.untyped_storage().resize_(0)
    else:
        group._to_sharded()


def reshard_before_summon(state: UnitState) -> None:
    """Free what a pass has left gathered of an inner FSDP1 unit, unless the summon began at the root."""
    if not (handle := state._handle) or not is_resting(handle) or handle._skipped_use_sharded_views:
        return
    if stage_of(state._exec_order_data.all_handles[0]) != "SUMMON_FULL_PARAMS":
        reshard(handle)


def _is_allocated(handle: ParamGroup, name: str) -> bool:
    whole = getattr(handle.flat_param, name, None)
    return whole is not None and whole.untyped_storage().nbytes() > 0


def _is_handle(group: ParamGroup) -> bool:
    return "flat_param" in vars(group)
