"""Keeps torch.compile from starting a graph in this package.

It leaves FSDP's own frames alone, and would compile the wrappers around them: slowly, over and over, and with their
side effects out of order. A wrapper that traced code calls is still inlined, so this adds no graph break.
"""

import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import wrapt

from fsdp_compat.engine.aliases import function_in
from fsdp_compat.fsdp import events


def install() -> None:
    wrapt.register_post_import_hook(_mark_package, "torch._dynamo.eval_frame")


def run_eagerly() -> None:
    """torch.compile still wraps a model, and compiles nothing."""
    from torch._dynamo import config

    config.disable = True


def _mark_package(eval_frame: ModuleType) -> None:
    if hasattr(eval_frame, "skip_code"):
        for name in _module_names(os.path.dirname(os.path.dirname(__file__)), "fsdp_compat"):
            wrapt.register_post_import_hook(functools.partial(_mark, eval_frame.skip_code), name)
    if hasattr(eval_frame, "set_code_exec_strategy"):
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        # These never run the model. What their handlers import and call of the standard library is left alone too.
        with_callees = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        for wrapper in (events._lazy_init, events._share_state, events._root_pre_forward, events._post_forward):
            eval_frame.set_code_exec_strategy(wrapper.__code__, with_callees)


def _module_names(folder: str, package: str) -> Iterator[str]:
    """Imports nothing, unlike `pkgutil.walk_packages`. Leaves out the scenarios, whose models may be compiled."""
    for _, name, is_package in pkgutil.iter_modules([folder]):
        if not is_package:
            yield f"{package}.{name}"
        elif name not in ("scenarios", "rig"):
            yield from _module_names(os.path.join(folder, name), f"{package}.{name}")


def _mark(skip_code: Callable[[CodeType], None], module: ModuleType) -> None:
    for code in _code_in(module, module.__name__):
        skip_code(code)


def _code_in(value: Any, home: str) -> Iterator[CodeType]:
    """The code that the module `home` defines in this value, nested functions included."""
    inner: list[Any] = []
    if isinstance(value, CodeType):
        yield value
        inner = list(value.co_consts)
    elif isinstance(value, property | classmethod | staticmethod):
        inner = [function_in(value)]
    elif inspect.isfunction(value) and value.__module__ == home:
        inner = [inspect.unwrap(value).__code__]
    elif (inspect.ismodule(value) and value.__name__ == home) or (inspect.isclass(value) and value.__module__ == home):
        inner = list(vars(value).values())
    for part in inner:
        yield from _code_in(part, home)
