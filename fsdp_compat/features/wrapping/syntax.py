"""The function under a callable, and its syntax tree, from its source or, failing that, from its bytecode."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import tokenize
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

_MAX_DECORATORS = 16


def plain_function(function: Any) -> FunctionType | None:
    """Return the Python function under decorators, unless it is torch's own plumbing."""
    if isinstance(function, nn.Module):  # a function that the kernels library made a module of
        function = _passed_on_to(type(function).forward)
    for _ in range(_MAX_DECORATORS):
        if isinstance(function, (MethodType, staticmethod)):
            function = function.__func__
        elif callable(function) and "__wrapped__" in getattr(function, "__dict__", ()):
            function = function.__wrapped__
        elif getattr(function, "__name__", None) != "forward":
            function = _passed_on_to(function) or function
    if not isinstance(function, FunctionType):
        return None
    home = function.__globals__.get("__name__", "")
    is_layer = home.startswith(("torch.nn.", "torch.ao.")) and home != "torch.nn.modules.module"
    # TransformerEncoder lists its first layer's weights only to look at their devices.
    if home.startswith("torch.") and (not is_layer or function.__qualname__ == "TransformerEncoder.forward"):
        return None
    return function


def _passed_on_to(function: Any) -> FunctionType | None:
    """Return the function inside a decorator that takes `*args` and does not use `functools.wraps`."""
    enclosed = []
    if isinstance(function, FunctionType) and function.__code__.co_flags & inspect.CO_VARARGS:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                enclosed += [cell.cell_contents] if isinstance(cell.cell_contents, FunctionType) else []
    return enclosed[0] if len(enclosed) == 1 else None


@functools.lru_cache(maxsize=4096)
def statements(code: CodeType, filename: str) -> list[ast.stmt]:
    """Return the body of a function. `filename` is for the cache: equal code objects can come from different files."""
    try:
        source = inspect.getsource(code)
        for node in ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                return node.body
    except (OSError, SyntaxError, tokenize.TokenError):  # the file may have been edited since its import
        pass
    return ast.parse("\n".join(_attribute_chains(code))).body


def _attribute_chains(code: CodeType) -> list[str]:
    """With no source (a prompt, `python -c`), bytecode still shows `a.b.c`, `x = a.b` and `for x in a.b`."""
    lines: list[str] = []
    chain = ""
    for step in dis.get_instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain += f".{step.argval}"
        elif step.opname == "FOR_ITER" and chain:
            chain += "[...]"
        elif step.opname not in ("GET_ITER", "EXTENDED_ARG"):
            if chain:
                lines.append(f"{names[0]} = {chain}" if step.opname.startswith("STORE_FAST") else chain)
            loads_local = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            chain = names[-1] if loads_local and names[-1].isidentifier() else ""
    return lines
