"""Runs an optimizer's own `step` on other tensors than those that it holds. Imports no torch."""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fsdp_compat.engine.library_types import Optimizer

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
Plan = Callable[[Any], Callable[[], object] | None]


def held_by(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_stepped_in_backward(parameter: Any) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def stand_in(optimizer: Optimizer, tensors: Mapping[Any, Any]) -> Any:
    """Make a shallow copy with no hooks and no parameter's state, which holds these tensors for its parameters."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(_settings_of(optimizer), **{table: collections.OrderedDict() for table in _HOOKS})
    copy.state = collections.defaultdict(dict, {k: v for k, v in optimizer.state.items() if isinstance(k, str)})
    copy.param_groups = [
        {**group, "params": [tensors[p] for p in group["params"] if p in tensors]} for group in optimizer.param_groups
    ]
    return copy


def take_settings(optimizer: Optimizer, stepped: Any) -> None:
    """Copy them back from a stand-in, whose step may have counted in them."""
    vars(optimizer).update(_settings_of(stepped))
    optimizer.state.update({key: value for key, value in stepped.state.items() if isinstance(key, str)})
    for group, theirs in zip(optimizer.param_groups, stepped.param_groups, strict=True):
        group.update(theirs, params=group["params"])


def bare_step(kind: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Run that class's `step`, without the hooks, which the real step runs once."""
    return (kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step)(optimizer, *args, **kwargs)


def replacing_hooks(own_class: Any, kind: Any, plan: Plan) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Make a pre-hook and a post-hook that run the update from `plan`, if it gives one, in place of `kind.step`.

    The other hooks, the closure and a subclass's own `step` still run once.
    """
    planned: list[Callable[[], object]] = []

    def step(twin: Any, *args: Any, **kwargs: Any) -> Any:
        result = bare_step(kind, stand_in(twin, {}), *args, **kwargs)
        planned[0]()
        return result

    has_own_step = inspect.unwrap(own_class.step) is not inspect.unwrap(kind.step)
    if has_own_step:  # its `super().step()` leads to the function above
        twin_class = type(own_class.__name__, (own_class, type(kind.__name__, (kind,), {"step": step})), {})

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        planned.clear()
        if args[0] is not optimizer or (update := plan(optimizer)) is None:
            return None
        planned.append(update)
        if not has_own_step:
            return (stand_in(optimizer, {}), *args[1:]), kwargs
        twin: Any = object.__new__(twin_class)
        twin.__dict__ = vars(optimizer)
        return (twin, *args[1:]), kwargs

    def after(*_: Any) -> None:
        if planned and not has_own_step:
            planned.pop()()
        planned.clear()

    return before, after


def count_global_step_hooks() -> int:
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    return len(_global_optimizer_pre_hooks)


def run_first(handle: Any) -> Any:
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)
    return handle


def around_closure(around: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return a step's arguments, with calls of its closure sent to `around(closure, *args, **kwargs)`."""

    def wrapped(one: Any) -> Any:
        is_closure = callable(one) and not isinstance(one, type) and not hasattr(one, "named_modules")
        return functools.wraps(one)(functools.partial(around, one)) if is_closure else one

    return tuple(map(wrapped, args)), {name: wrapped(one) for name, one in kwargs.items()}


def _settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """Return its attributes, without its parameters, state and hooks."""
    left_out = ("step", "train", "eval", "state", "param_groups")
    return {name: value for name, value in vars(optimizer).items() if name not in left_out and "_hooks" not in name}
