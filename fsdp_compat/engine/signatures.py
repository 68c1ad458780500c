"""Whether a wrapper fits its target's arguments, and a call that passes on those that the wrapper does not know."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from fsdp_compat.engine.record import Original, Wrap


class _Parameters(NamedTuple):
    positional: list[str]
    by_name: list[str]
    takes_any_position: bool
    takes_any_name: bool


def _parameters(function: Callable[..., Any], skip: int = 0, follow_wrapped: bool = True) -> _Parameters:
    found = list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())[skip:]
    return _Parameters(
        [one.name for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)],
        [one.name for one in found if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)],
        any(one.kind is one.VAR_POSITIONAL for one in found),
        any(one.kind is one.VAR_KEYWORD for one in found),
    )


def misfit(target: Wrap, function: Callable[..., Any]) -> str | None:
    """Why the wrapper cannot go around this function, if it cannot."""
    ours = _parameters(target.wrapper, skip=1)
    if not ours.positional and not target.arguments:
        return None
    theirs = _parameters(function)
    for position, name in enumerate(ours.positional):
        if position >= len(theirs.positional):
            if not theirs.takes_any_position:
                return f"has no argument {name!r}"
        elif name in ours.by_name and theirs.positional[position] not in (name, "self", "cls"):
            return f"has the argument {theirs.positional[position]!r} in place of {name!r}"
    is_opaque = theirs.takes_any_position and theirs.takes_any_name
    missing = [name for name in target.arguments if name not in theirs.by_name and not is_opaque]
    return f"has no argument {missing[0]!r}" if missing else None


def chain(target: Original, wrappers: list[Callable[..., Any]]) -> Original:
    """The target inside these wrappers, of which the first is the innermost."""
    return functools.reduce(functools.partial(_around, target), wrappers, target)


def _around(target: Original, original: Original, wrapper: Callable[..., Any]) -> Original:
    ours = _parameters(wrapper, skip=1)
    count, known = len(ours.positional), frozenset(ours.by_name)
    if _takes_all(ours, target):  # a partial adds no frame to a call, or to a traceback
        return functools.wraps(original)(functools.partial(wrapper, original))

    def call(*args: Any, **kwargs: Any) -> Any:
        fits = ours.takes_any_position or len(args) <= count
        if fits and (not kwargs or ours.takes_any_name or known.issuperset(kwargs)):
            return wrapper(original, *args, **kwargs)
        unknown = {name: kwargs.pop(name) for name in list(kwargs) if name not in known and not ours.takes_any_name}
        extra, args = ((), args) if fits else (args[count:], args[:count])

        @functools.wraps(original)
        def completed(*given: Any, **named: Any) -> Any:
            given += tuple(named.pop(name) for name in ours.positional[len(given) :] if extra)
            return original(*given, *extra, **named, **unknown)

        return wrapper(completed, *args, **kwargs)

    return functools.wraps(original)(call)


def _takes_all(ours: _Parameters, target: Original) -> bool:
    if ours.takes_any_position and ours.takes_any_name:
        return True
    theirs = _parameters(target, follow_wrapped=False)  # a decorator may take arguments of its own
    has_more = theirs.takes_any_position or len(theirs.positional) > len(ours.positional)
    others = set(theirs.by_name) - {*ours.by_name, *theirs.positional[: len(ours.positional)]}
    has_other_names = theirs.takes_any_name or bool(others)
    return (ours.takes_any_position or not has_more) and (ours.takes_any_name or not has_other_names)


def posing_as(original: Original, function: Any) -> Original:
    """Libraries rebuild a function from its source in its `__globals__`, so those are the original's too.

    A plain function, since wrapt's proxies cannot be deep-copied or pickled, and `method.__func__` skips them.
    """
    namespace = getattr(original, "__globals__", function.__globals__)
    posed: Any = functools.wraps(original)(FunctionType(function.__code__, namespace, closure=function.__closure__))
    posed.__wrapped__ = getattr(original, "__wrapped__", original)  # scripts take it to get past a decorator
    return posed
