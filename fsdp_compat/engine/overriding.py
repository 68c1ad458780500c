"""Changes one object for the length of a block, or one function for the life of a process."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fsdp_compat.engine import aliases


@contextlib.contextmanager
def overriding(target: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Set instance attributes, and put back what was there. Goes around nn.Module's `__setattr__`."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def intercept(owner: Any, name: str, wrapper: Callable[..., Any], with_aliases: bool = True) -> None:
    """Send every call to `wrapper(original, ...)`, around the patches. Only for processes that a tool has started."""
    found = inspect.getattr_static(owner, name)
    original = aliases.function_in(found)

    @functools.wraps(original, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    aliases.forwarded[intercepted] = original
    setattr(owner, name, type(found)(intercepted) if isinstance(found, (staticmethod, classmethod)) else intercepted)
    if with_aliases and isinstance(owner, ModuleType):
        for module in aliases.modules_naming([name]):
            if aliases.namespace(module)[name] is found:
                setattr(module, name, intercepted)


def change_arguments(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """As `intercept`: pass these arguments, or their defaults, through a function. Unknown names are skipped."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        for key in changes.keys() & bound.signature.parameters.keys():
            given = bound.arguments.get(key, bound.signature.parameters[key].default)
            if (changed := changes[key](given)) is not given:
                bound.arguments[key] = changed
        return original(*bound.args, **bound.kwargs)

    intercept(owner, name, wrapper)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leave inference mode, whose tensors can never be trained or written to later, and keep gradients as they are."""
    import torch

    wanted = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(wanted):
        yield
