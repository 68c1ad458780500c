"""Runs any call as a unit's forward pass, and lets a unit that was used first give up being the root."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Demand
from fsdp_compat.fsdp.param_groups import holders_of, is_gathered
from fsdp_compat.fsdp.passes.unfinished import end_forward, is_in_forward
from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import UnitState, fsdp_version, modules_of, param_groups, state_of, states_under
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import inner, units

INTERCEPTOR = "_compiled_call_impl"  # nn.Module calls it in place of its hooks and forward
_RESHARDS = "_fsdp_compat_reshards"
LEAVES_VIEWS = Demand()


class Interceptor(functools.partial[Any]):
    """nn.Module leaves it out of copies and pickles. For a class that copies itself, as LSTM does, it becomes None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def call_plainly(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """With its hooks, and without its interceptor."""
    return module._call_impl(*args, **kwargs)


def call_in(unit: Any, stays: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The hooks of the unit's module do not run. With `stays`, its weights can be read after the call."""
    state = state_of(unit)
    try:
        if fsdp_version(state) == 1:
            return _call_in_fsdp1(unit, stays and unit._handle is not None, call, args, kwargs)
        args, kwargs = state._pre_forward(unit, args, kwargs)
        output = call(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if stays:
                for group in param_groups(state):
                    stack.enter_context(overriding(group, {"post_forward_mesh_info": None}))
            return state._post_forward(unit, args, output)
    except Exception:
        if is_in_forward(state):
            end_forward(state, unit, args)
        raise


def _call_in_fsdp1(unit: Any, stays: bool, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`module.weight` stays the whole view, while `parameters()` gives the shards again."""
    views: list[tuple[Any, str, Any]] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if stays:
            views.extend((*holder, getattr(*holder)) for holder in holders_of(unit._handle))
        return output

    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(inner(unit), {INTERCEPTOR: run}))
        if stays:
            stack.enter_context(keeping_cast_copy(unit._handle))
        output = type(unit).forward(unit, *args, **kwargs)
    if stays:
        leave_views(unit._handle, views)
    return output


def leave_views(handle: Any, views: list[tuple[Any, str, Any]]) -> None:
    """Put whole views on the modules, until `drop_views`. Without original parameters, FSDP1 leaves them itself."""
    if handle._use_orig_params and not handle._skipped_use_sharded_views:
        LEAVES_VIEWS.turn_on()
        vars(handle)[RECORD].views = views
        for module, name, view in views:
            vars(module)[name] = view


def views_of_last_pass(handle: Any) -> list[tuple[Any, str, Any]]:
    """The unit must keep its original parameters."""
    flat = handle.flat_param
    views = {(info.module, info.param_name): view for info, view in zip(flat._param_infos, flat._tensors, strict=True)}
    for info in flat._shared_param_infos:
        views[info.module, info.param_name] = views[info.prim_module, info.prim_param_name]
    return [(module, name, view) for (module, name), view in views.items()]


def keeping_cast_copy(handle: Any) -> contextlib.AbstractContextManager[None]:
    """Under NO_SHARD, the end of a forward pass would free the 16-bit copy that the views point to."""
    return overriding(handle, {"post_reshard": lambda: None})


def wait_for_readers(root: UnitState) -> None:
    """A call that `stays` keeps NO_SHARD's 16-bit copy, which FSDP1 fills again for backward on a side stream."""
    kept = getattr(root._handle.flat_param, "_mp_shard", None) if root._handle else None
    if kept is not None and kept.untyped_storage().nbytes():
        root._pre_unshard_stream.wait_stream(root._device_handle.current_stream())


def drop_views(handle: Any) -> None:
    """FSDP1 would take them for parameters that the user has set."""
    record = vars(handle).get(RECORD)
    while record and record.views:
        module, name, view = record.views.pop()
        if vars(module).get(name) is view:
            vars(module)[name] = module._parameters[name]


def is_unused(state: UnitState) -> bool:
    return state._is_root is None


def has_whole_weights(group: Any) -> bool:
    """On the modules, now."""
    if "flat_param" not in vars(group):
        return group.is_unsharded
    weights = [getattr(*holder) for holder in holders_of(group)]
    is_shaped = all(weight.shape == shape for weight, shape in zip(weights, group.flat_param._shapes, strict=False))
    return is_shaped and is_gathered(group) and all(weight.untyped_storage().nbytes() for weight in weights)


def holds_other_weights(group: Any, modules: set[Module], is_first_use: bool) -> bool:
    """Has the user put tensors in the place of the group's on any of these modules, as `functional_call` does?"""
    held = [getattr(module, name, None) for module, name in holders_of(group) if module in modules]
    if "flat_param" in vars(group):
        flat = group.flat_param
        own = set(map(id, (*(flat._params or ()), *(flat._shared_params or ()))))
        return any(id(weight) not in own and getattr(weight, "_base", None) is not flat for weight in held)
    names = "sharded_param", "_sharded_post_forward_param", "_unsharded_param"
    own = {id(vars(param).get(name)) for param in group.fsdp_params for name in names}
    # In its first use FSDP2 adopts the shards that it finds.
    return any(id(weight) not in own and not (is_first_use and is_dtensor(weight)) for weight in held)


def remember_resharding(state: UnitState, patch_id: str) -> None:
    """Call it ahead of a unit's first use, in which FSDP2 turns resharding off for a root."""
    for group in param_groups(state):
        if fsdp_version(state) == 2 and _RESHARDS not in vars(group):
            marks.mark(patch_id, group, _RESHARDS, group.post_forward_mesh_info)


def demote_inner_roots(state: UnitState) -> bool:
    """Ahead of this unit's first use. Was any unit in it used before?"""
    inside = [found for found in map(state_of, units(modules_of(state)[0])) if found is not state]
    earlier = [used for root in inside if root._is_root for used in states_under(root)]
    for used in earlier:
        used._is_root = None
        if fsdp_version(used) == 2:
            for group in param_groups(used):
                group.post_forward_mesh_info = vars(group).get(_RESHARDS, group.post_forward_mesh_info)
                group._post_forward_indices.clear()
    return bool(earlier)


def initialize(state: UnitState) -> None:
    state._lazy_init()
