"""torch's record of a unit, and of the model that it is part of. Imports no torch."""

import functools
import sys
from typing import Any

from fsdp_compat.fsdp.targets import FSDP2_STATE
from fsdp_compat.fsdp.units import is_fsdp2

GATHERING = "_fsdp_compat_gathering"
NEEDS_NO_GATHER = "_fsdp_compat_needs_no_gather"  # on a root, while it runs only a part whose weights are whole


class UnitState:
    """An FSDP1 wrapper or an FSDP2 state. The class is empty, so that mypy lets only this package look inside."""


class ParamGroup:
    """What FSDP gathers in one go: an FSDP1 handle or an FSDP2 parameter group. Empty for the same reason."""


def state_of(unit: Any) -> UnitState:
    """FSDP2 modules that were sharded as one list share theirs."""
    return unit._get_fsdp_state() if is_fsdp2(unit) else unit


def fsdp_version(state: UnitState) -> int:
    return 2 if "_state_ctx" in vars(state) else 1


def is_root(state: UnitState) -> bool:
    """False too before the first use."""
    return bool(state._is_root)


def root_of(state: UnitState) -> UnitState | None:
    """Under FSDP2. None before the first use."""
    return next(iter(state._state_ctx.all_states), None)


def device_of(state: UnitState) -> Any:
    """Where the unit computes, also if its shards are offloaded."""
    return state._device if fsdp_version(state) == 2 else state.compute_device


def precision_of(state: UnitState) -> Any:
    """The mixed-precision policy."""
    return state._mp_policy if fsdp_version(state) == 2 else state.mixed_precision


def modules_of(owner: UnitState | ParamGroup) -> tuple[Any, ...]:
    """FSDP1's wrapper or its handle's module, or the modules given to `fully_shard` (one before torch 2.5)."""
    notes = vars(owner)
    if "_fsdp_wrapped_module" in notes.get("_modules", ()):
        return (owner,)
    if "_fully_sharded_module" in notes:
        return (notes["_fully_sharded_module"],)
    return notes.get("_modules") or notes.get("modules") or (notes.get("_module", notes.get("module")),)


def param_groups(state: UnitState) -> list[ParamGroup]:
    """The unit's own."""
    if "_fsdp_param_groups" in vars(state):
        return list(state._fsdp_param_groups)
    only = vars(state)["_fsdp_param_group"] if fsdp_version(state) == 2 else state._handle
    return [only] if only else []


def states_under(root: UnitState) -> list[UnitState]:
    """The whole model's, parents first."""
    return root._state_ctx.all_states if fsdp_version(root) == 2 else root._all_fsdp_states


def groups_under(root: UnitState) -> list[ParamGroup]:
    """The whole model's, parents first."""
    if fsdp_version(root) == 1:
        return root._all_handles
    return list(dict.fromkeys(group for state in states_under(root) for group in param_groups(state)))


def stage_of(owner: UnitState | ParamGroup) -> str:
    """Such as IDLE, FORWARD or SUMMON_FULL_PARAMS."""
    return (owner.training_state if "training_state" in vars(owner) else owner._training_state).name


def is_in_pass(state: UnitState) -> bool:
    """Has an FSDP2 model's forward pass begun, and not ended?"""
    return fsdp_version(state) == 2 and state._state_ctx.iter_forward_root is not None


def is_in_own_pass(state: UnitState) -> bool:
    """Not in one that a part has begun, as the embedding does if it is one of a unit's several modules."""
    return fsdp_version(state) == 2 and state._state_ctx.iter_forward_root is state


def runs_on_copy(state: UnitState) -> bool:
    """Does the unit run on a whole copy that this package has gathered? Its forward must then hold no collective."""
    return GATHERING in vars(state)


def is_in_use(state: UnitState) -> bool:
    """Is a forward or backward pass running on the unit's gathered weights, or may one?"""
    return runs_on_copy(state) or stage_of(state) in ("FORWARD", "FORWARD_BACKWARD", "PRE_BACKWARD")


def keeps_all_gathered(root: UnitState) -> bool:
    """After a forward pass, so that the next holds no collective among all the ranks."""
    if vars(root).get(NEEDS_NO_GATHER):
        return True
    groups = groups_under(root)
    if fsdp_version(root) == 2:
        return all(not group._reshard_after_forward or group._use_post_forward_mesh for group in groups)
    inner = [group for group in groups if group is not root._handle]
    return all(group._sharding_strategy.name not in ("FULL_SHARD", "HYBRID_SHARD") for group in inner)


def reduces_gradients(state: UnitState) -> tuple[bool, bool]:
    """Does this backward pass reduce any within a replica, and any across the replicas?"""
    if fsdp_version(state) == 1:
        return state._sync_gradients, state._sync_gradients
    reducing = [group for group in groups_under(state) if group.reduce_grads]
    return bool(reducing), any(group.all_reduce_grads for group in reducing)


def cast_inputs(state: UnitState, inputs: Any) -> Any:
    """As FSDP2 casts a unit's inputs, with its own helpers: the containers that they enter differ by release."""
    policy, home = state._mp_policy, next(filter(None, map(sys.modules.get, FSDP2_STATE)))
    if not (policy.cast_forward_inputs and policy.param_dtype):
        return inputs
    walk = getattr(home, "tree_map", None) or home._apply_to_tensors
    return walk(functools.partial(home._cast_fp_tensor, policy.param_dtype), inputs)
