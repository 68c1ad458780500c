"""Runs an optimizer's own `step` on other tensors than those that it holds. Imports no torch."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_TAKEN_OVER = "_fsdp_compat_stepped_by"


def held_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Its attributes, without its parameters, state and hooks."""
    left_out = ("step", "train", "eval", "state", "param_groups", _TAKEN_OVER)
    return {name: value for name, value in vars(optimizer).items() if name not in left_out and "_hooks" not in name}


def stand_in(optimizer: Any, tensors: Mapping[Any, Any]) -> Any:
    """A shallow copy with no hooks and no parameter's state, which holds these tensors for its parameters."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(settings_of(optimizer), **{table: collections.OrderedDict() for table in _HOOKS})
    copy.state = collections.defaultdict(dict, {k: v for k, v in optimizer.state.items() if isinstance(k, str)})
    copy.param_groups = [
        {**group, "params": [tensors[p] for p in group["params"] if p in tensors]} for group in optimizer.param_groups
    ]
    return copy


def take_settings(optimizer: Any, stepped: Any) -> None:
    """From a stand-in, whose step may have counted in them."""
    vars(optimizer).update(settings_of(stepped))
    optimizer.state.update({key: value for key, value in stepped.state.items() if isinstance(key, str)})
    for group, theirs in zip(optimizer.param_groups, stepped.param_groups, strict=True):
        group.update(theirs, params=group["params"])


def bare_step(optimizer: Any) -> None:
    """Without the hooks, which the real step runs once."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def take_over_step(optimizer: Any, name: str, plan: Callable[[Any], Callable[[], object] | None]) -> None:
    """At each step `plan` may give a function that does the update. The hooks and the closure still run once."""
    if name in vars(optimizer).setdefault(_TAKEN_OVER, set()):
        return
    vars(optimizer)[_TAKEN_OVER].add(name)
    planned: list[Callable[[], object]] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
        planned.clear()
        if args[0] is not optimizer or (update := plan(optimizer)) is None:
            return None
        planned.append(update)
        return (stand_in(optimizer, {}), *args[1:]), kwargs

    def after(*_: Any) -> None:
        if planned:
            planned.pop()()

    optimizer.register_step_pre_hook(before)
    handle = optimizer.register_step_post_hook(after)
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)
