"""The life of a sharded model, as events, with one wrapper for each.

Each public function subscribes a handler, and returns the targets for its patch's record. The events of a model's
passes go to that model's own handlers; sharded_model.py describes them.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.dispatch import Demand, Event
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp.sharded_model import HAS_LISTENERS, RECORD, Handler, ShardedModel, live_models
from fsdp_compat.fsdp.states import UnitState, runs_on_copy
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2

Targets = tuple[Wrap, ...]
_units: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()  # in the order of their making


def before_sharding(handler: Callable[[], object]) -> Targets:
    """The handler runs ahead of each unit's wrap."""
    return _targets(_WRAP, (_before_sharding, handler))


def state_made(handler: Callable[[UnitState], object]) -> Targets:
    """The handler runs for each unit, once it knows its device."""
    return _targets(_WRAP, (_state_made, handler))


def unit_made(handler: Callable[[Any], object]) -> Targets:
    """The handler gets FSDP1's wrapper, or each module that was given to `fully_shard`.

    If its patch is applied later, it gets the units that are there by then.
    """
    return _targets(_WRAP, (_unit_made, handler))


def before_first_pass(handler: Callable[[UnitState, Any], object]) -> Targets:
    """The handler gets a unit that is called before any use, and so is about to become a root, with its module."""
    return _targets(_FORWARD, (_before_first_pass, handler))


def called_without_inputs(handler: Callable[[], object]) -> Targets:
    """The handler runs ahead of each pass in which a root gets no arguments."""
    return _targets(_FORWARD, (_called_without_inputs, handler))


def before_first_use(handler: Callable[[UnitState], object]) -> Targets:
    """The handler gets a unit that is about to become a root, in a pass, a save or a load."""
    return _targets(_LAZY_INIT, (_before_first_use, handler))


def first_use(handler: Callable[[UnitState], object]) -> Targets:
    """The handler gets each root, when FSDP has learnt which units lie in it and before it gathers any."""
    return _targets(_FIRST_USE, (_first_use, handler))


def each_model(kind: type[Handler]) -> Targets:
    """Each model gets a handler of this class at its first use, or at its next pass if the patch is applied later."""
    targets = _targets(_FIRST_USE, (_first_use, kind), kind.fsdp) + _targets(_FORWARD, None, kind.fsdp)
    for event in kind.own_events():
        if event in _LATER_PLACES:
            targets += _targets(_LATER_PLACES[event], None, kind.fsdp, HAS_LISTENERS[event])
    return targets


def before_summon(handler: Callable[[UnitState, bool], object]) -> Targets:
    """The handler gets each FSDP1 unit in `summon_full_params` and state dicts, and learns if it writes back."""
    module, name = "torch.distributed.fsdp._unshard_param_utils", "_unshard_fsdp_state_params"
    return (Wrap(module, name, _summon, subscribes=(_before_summon, handler)),)


def live_units() -> list[Any]:
    """List the units that are alive, also those of a model that has yet to be used."""
    return list(_units)


def _make_fsdp1_unit(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> None:
    _begin_wrap()
    original(unit, *args, **kwargs)
    _end_wrap(unit, [unit])


def _make_fsdp2_unit(original: Original, state: Any, modules: Any, /, *args: Any, **kwargs: Any) -> None:
    _begin_wrap()
    original(state, modules, *args, **kwargs)
    is_unit = type(state).__name__ == "FSDPState"  # `replicate` has a subclass, and shards nothing
    given = list(modules) if isinstance(modules, tuple) else [modules]
    _end_wrap(state, given if is_unit else [])


def _begin_wrap() -> None:
    for handler in reversed(_before_sharding.handlers):
        handler()


def _end_wrap(state: UnitState, made: list[Any]) -> None:
    for handler in _state_made.handlers:
        handler(state)
    for unit in made:
        _units[unit] = None
        for handler in _unit_made.handlers:
            handler(unit)


def _lazy_init(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    if state._is_root is None:
        for handler in reversed(_before_first_use.handlers):
            handler(state)
    return original(state, *args, **kwargs)


def _share_state(original: Original, root: Any, /, *args: Any, **kwargs: Any) -> None:
    original(root, *args, **kwargs)
    kinds = _handler_classes()
    model = ShardedModel(root, has_run=False) if kinds else None
    for handler in _first_use.handlers:
        if model and handler in kinds:
            model.start(handler)
        else:
            handler(root)
    if model:
        model.keep_only(kinds)


def _root_pre_forward(original: Original, state: Any, module: Module, args: Any, kwargs: Any) -> Any:
    if state._is_root is False:
        return original(state, module, args, kwargs)
    if not args and not kwargs:
        for handler in _called_without_inputs.handlers:
            handler()
    model = vars(state).get(RECORD)
    if state._is_root is None:
        for handler in reversed(_before_first_pass.handlers):
            handler(state, module)
    elif model := (model if model and model.is_up_to_date else _catch_up(state)):
        for listener in model.listeners["before_forward"]:
            listener(module, args, kwargs)
    inputs = original(state, module, args, kwargs)
    if state._is_root and (model := vars(state).get(RECORD)):
        for listener in model.listeners["forward_begun"]:
            listener(module, args, kwargs)
        for listener in model.listeners["inputs_ready"]:
            listener(*inputs)
        model.has_run = True
    return inputs


def _hook_fsdp1_output(original: Original, state: Any, module: Module, outputs: Any, handle: Any) -> Any:
    return original(state, module, _final_output(state, outputs) if state._is_root else outputs, handle)


def _hook_fsdp2_output(original: Original, state: Any, output: Any) -> Any:
    return original(state, _final_output(state, output) if state._is_root else output)


def _final_output(root: UnitState, output: Any) -> Any:
    for listener in _listeners(root, "forward_output"):
        output = listener(output)
    return output


def _post_forward(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original(state, *args, **kwargs)
    if state._is_root:
        for listener in _listeners(state, "after_forward"):
            listener()
    return output


def _queue_final_callback(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP1 calls it for the root, and FSDP2 for every unit."""
    shared = vars(state).get("_state_ctx")
    if shared is None or not shared.post_backward_final_callback_queued:
        for listener in _listeners(state, "backward_begun"):
            listener()
    return original(state, *args, **kwargs)


def _final_callback(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 ends the pass on whichever unit began it."""
    for listener in _listeners(state, "before_backward_ends"):
        listener()
    result = original(state, *args, **kwargs)
    for listener in _listeners(state, "after_backward"):
        listener()
    return result


def _summon(original: Original, module: Module, state: Any, writeback: bool, *args: Any, **kwargs: Any) -> Any:
    for handler in reversed(_before_summon.handlers):
        handler(state, writeback)
    return original(module, state, writeback, *args, **kwargs)


def _listeners(state: UnitState, event: str) -> list[Callable[..., Any]]:
    model = vars(state).get(RECORD)
    return model.listeners[event] if model else []


def _handler_classes() -> list[type[Handler]]:
    return [handler for handler in _first_use.handlers if isinstance(handler, type)]


def _catch_up(root: UnitState) -> ShardedModel | None:
    """Start the handlers of patches that were applied after the model's first use."""
    model, kinds = vars(root).get(RECORD), _handler_classes()
    if kinds and not runs_on_copy(root):
        model = model or ShardedModel(root, has_run=True)
        for kind in kinds:
            model.start(kind)
        model.keep_only(kinds)
    return model


def _update_models(_: list[Any]) -> None:
    kinds = _handler_classes()
    for model in live_models():
        if kinds:
            model.keep_only(kinds)
        else:
            model.forget()


def _show_units(handlers: list[Any]) -> None:
    for unit in list(_units):
        for handler in handlers:
            handler(unit)


def _targets(
    places: Any, subscribes: tuple[Event, Any] | None, only: int | None = None, demand: Demand | None = None
) -> Targets:
    wrap = functools.partial(Wrap, subscribes=subscribes, demand=demand)
    both = wrap(*places[0]), wrap(*places[1], when=HAS_FSDP2)
    return (both[only - 1],) if only else both


def _in_both(fsdp1: str, fsdp2: str, wrapper: Callable[..., Any]) -> tuple[Any, Any]:
    return (FSDP1_RUNTIME, fsdp1, wrapper), (FSDP2_STATE, f"FSDPState.{fsdp2}", wrapper)


_before_sharding, _state_made, _unit_made = Event(), Event(), Event(_show_units)
_before_first_pass, _before_first_use, _first_use, _before_summon = Event(), Event(), Event(_update_models), Event()
_called_without_inputs = Event()

_WRAP = (
    (FSDP1, "FullyShardedDataParallel.__init__", _make_fsdp1_unit),
    (FSDP2_STATE, "FSDPState.init", _make_fsdp2_unit),
)
_LAZY_INIT = _in_both("_lazy_init", "_lazy_init", _lazy_init)
_FIRST_USE = _in_both("_share_state_and_init_handle_attrs", "_init_shared_state", _share_state)
_FORWARD = _in_both("_root_pre_forward", "_root_pre_forward", _root_pre_forward)
_BACKWARD_END = _in_both("_post_backward_final_callback", "_root_post_backward_final_callback", _final_callback)
_LATER_PLACES = {
    "forward_output": (
        (FSDP1_RUNTIME, "_register_pre_backward_hooks", _hook_fsdp1_output),
        (FSDP2_STATE, "FSDPState._register_pre_backward_hook", _hook_fsdp2_output),
    ),
    "after_forward": _in_both("_post_forward", "_post_forward", _post_forward),
    "backward_begun": _in_both(
        "_register_post_backward_final_callback", "_register_root_post_backward_final_callback", _queue_final_callback
    ),
    "before_backward_ends": _BACKWARD_END,
    "after_backward": _BACKWARD_END,
}
