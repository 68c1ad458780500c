"""The life of a sharded model, as events. Each function subscribes a handler, and returns the targets for its record.

`only` limits a subscription to FSDP1 or FSDP2. Handlers run in the order of their patches' `after`: the innermost
patch's runs last in a `before_` event, and first in the others.
"""

from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp.states import UnitState, root_of
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_RUNTIME, FSDP2_STATE, HAS_FSDP2

Targets = tuple[Wrap, ...]
Handler = Callable[[UnitState], object]
PassHandler = Callable[[UnitState, Any, Any, Any], object]  # (the root, its module, the pass's args and kwargs)

_WRAP = (FSDP1, "FullyShardedDataParallel.__init__"), (FSDP2_STATE, "FSDPState.init")
_FIRST_USE = (FSDP1_RUNTIME, "_share_state_and_init_handle_attrs"), (FSDP2_STATE, "FSDPState._init_shared_state")
_FORWARD = (FSDP1_RUNTIME, "_root_pre_forward"), (FSDP2_STATE, "FSDPState._root_pre_forward")
_FORWARD_END = (FSDP1_RUNTIME, "_post_forward"), (FSDP2_STATE, "FSDPState._post_forward")
_OUTPUT = (FSDP1_RUNTIME, "_register_pre_backward_hooks"), (FSDP2_STATE, "FSDPState._register_pre_backward_hook")
_BACKWARD = (
    (FSDP1_RUNTIME, "_register_post_backward_final_callback"),
    (FSDP2_STATE, "FSDPState._register_root_post_backward_final_callback"),
)
_BACKWARD_END = (
    (FSDP1_RUNTIME, "_post_backward_final_callback"),
    (FSDP2_STATE, "FSDPState._root_post_backward_final_callback"),
)
_SUMMON = "torch.distributed.fsdp._unshard_param_utils", "_unshard_fsdp_state_params"


def before_sharding(handler: Callable[[], object]) -> Targets:
    """Ahead of each unit's wrap."""
    return _targets(_WRAP, _before(lambda _: handler()))


def state_made(handler: Handler) -> Targets:
    """For each unit, once it knows its device."""
    return _targets(_WRAP, _after(handler))


def unit_made(handler: Callable[[Any], object]) -> Targets:
    """The handler gets FSDP1's wrapper, or each module that was given to `fully_shard`."""

    def fsdp2(original: Original, state: Any, modules: Any, /, *args: Any, **kwargs: Any) -> None:
        original(state, modules, *args, **kwargs)
        if type(state).__name__ == "FSDPState":  # `replicate` has a subclass, and shards nothing
            for module in modules if isinstance(modules, tuple) else [modules]:
                handler(module)

    return _targets(_WRAP, _after(handler), fsdp2)


def first_use(handler: Handler, only: int | None = None) -> Targets:
    """Once for each root, when FSDP has learnt which units lie in it, and before it gathers any."""
    return _targets(_FIRST_USE, _after(handler), only=only)


def before_forward(handler: PassHandler, only: int | None = None) -> Targets:
    """Ahead of each call of a root, and of a unit that has not been used and may turn out to be one."""

    def wrapper(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if state._is_root is not False:
            handler(state, module, args, kwargs)
        return original(state, module, args, kwargs)

    return _targets(_FORWARD, wrapper, only=only)


def forward_begun(handler: PassHandler, only: int | None = None) -> Targets:
    """In each call of a root, after `first_use` and before the root gathers."""

    def wrapper(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
        result = original(state, module, args, kwargs)
        if state._is_root:
            handler(state, module, args, kwargs)
        return result

    return _targets(_FORWARD, wrapper, only=only)


def forward_output(handler: Callable[[UnitState, Any], Any], only: int | None = None) -> Targets:
    """The handler gets the root's output before FSDP hooks it, and returns what takes its place."""

    def fsdp1(original: Original, state: Any, module: Any, outputs: Any, handle: Any) -> Any:
        return original(state, module, handler(state, outputs) if state._is_root else outputs, handle)

    def fsdp2(original: Original, state: Any, output: Any) -> Any:
        return original(state, handler(state, output) if state._is_root else output)

    return _targets(_OUTPUT, fsdp1, fsdp2, only)


def after_forward(handler: Handler) -> Targets:
    """When FSDP has ended a root's forward pass."""
    return _targets(_FORWARD_END, _after(lambda state: state._is_root and handler(state)))


def backward_begun(handler: Handler, only: int | None = None) -> Targets:
    """At least once in each backward pass, ahead of its first gather. Under FSDP2 the state is any unit's."""
    return _targets(_BACKWARD, _before(handler), only=only)


def before_backward_ends(handler: Handler, only: int | None = None) -> Targets:
    """Autograd has finished, and FSDP has yet to tidy up."""
    return _targets(_BACKWARD_END, _before(handler), _before(_for_root(handler)), only)


def after_backward(handler: Handler, only: int | None = None) -> Targets:
    return _targets(_BACKWARD_END, _after(handler), _after(_for_root(handler)), only)


def before_summon(handler: Callable[[UnitState, bool], object]) -> Targets:
    """For each FSDP1 unit, in `summon_full_params` and state dicts. The handler also learns if it writes back."""

    def wrapper(original: Original, module: Any, state: Any, writeback: bool, *args: Any, **kwargs: Any) -> Any:
        handler(state, writeback)
        return original(module, state, writeback, *args, **kwargs)

    return (Wrap(*_SUMMON, wrapper),)


def _for_root(handler: Handler) -> Handler:
    """FSDP2 ends the pass on whichever unit began it."""
    return lambda state: handler(root_of(state) or state)


def _before(handler: Callable[[Any], object]) -> Callable[..., Any]:
    def wrapper(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler(state)
        return original(state, *args, **kwargs)

    return wrapper


def _after(handler: Callable[[Any], object]) -> Callable[..., Any]:
    def wrapper(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(state, *args, **kwargs)
        handler(state)
        return result

    return wrapper


def _targets(places: Any, fsdp1: Any, fsdp2: Any = None, only: int | None = None) -> Targets:
    (module1, name1), (module2, name2) = places
    both = Wrap(module1, name1, fsdp1), Wrap(module2, name2, fsdp2 or fsdp1, when=HAS_FSDP2)
    return (both[only - 1],) if only else both
