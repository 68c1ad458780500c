"""Whether an FSDP1 handle's or an FSDP2 parameter group's weights are gathered, and freeing them. Imports no torch."""

from typing import Any

from fsdp_compat.toolkit.owners import param_groups


def units_under(root: Any) -> list[Any]:
    """The handles or groups of a root's state, parents first."""
    if "_state_ctx" not in vars(root):
        return root._all_handles
    return list(dict.fromkeys(group for state in root._state_ctx.all_states for group in param_groups(state)))


def has_shards(unit: Any) -> bool:
    return not _is_handle(unit) or unit.uses_sharded_strategy


def is_gathered(unit: Any) -> bool:
    return not unit.needs_unshard() if _is_handle(unit) else not unit.is_sharded


def is_resting(unit: Any) -> bool:
    """Gathered from shards, and not in use."""
    return has_shards(unit) and unit._training_state.name == "IDLE" and is_gathered(unit)


def keeps_all_gathered(root: Any) -> bool:
    """After a forward pass, so that the next holds no collective among all the ranks."""
    units = units_under(root)
    if "_state_ctx" in vars(root):
        return all(not unit._reshard_after_forward or unit._use_post_forward_mesh for unit in units)
    inner = [unit for unit in units if unit is not root._handle]
    return all(unit._sharding_strategy.name not in ("FULL_SHARD", "HYBRID_SHARD") for unit in inner)


def shards_of(unit: Any) -> list[Any]:
    """The parameters that an optimizer holds."""
    if _is_handle(unit):
        return unit.flat_param._params or [unit.flat_param]
    return [parameter.sharded_param for parameter in unit.fsdp_params]


def free(unit: Any) -> None:
    if _is_handle(unit):
        unit.reshard(True)
        unit._prefetched = False
    else:
        unit._to_sharded()


def _is_handle(unit: Any) -> bool:
    return "flat_param" in vars(unit)
