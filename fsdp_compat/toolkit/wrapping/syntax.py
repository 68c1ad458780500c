"""A function's syntax tree, from its source or, failing that, from its bytecode."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from types import CodeType


@functools.lru_cache(maxsize=4096)
def statements(code: CodeType, filename: str) -> list[ast.stmt]:
    """The body of a function. `filename` is for the cache: equal code objects can come from different files."""
    try:
        source = inspect.getsource(code)
        for node in ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                return node.body
    except (OSError, SyntaxError):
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
