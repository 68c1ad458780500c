"""Finds the private names that this package's source reads from other objects."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

from stacks import ROOT


def spelled_in(node: ast.AST, *, in_text: bool = False) -> set[str]:
    """`in_text` adds those in strings, as for `getattr`."""
    found: set[str] = set()
    for child in ast.walk(node):
        if isinstance(child, ast.Attribute) and getattr(child.value, "id", None) != "self":
            found.add(child.attr)
        elif in_text and isinstance(child, ast.Constant) and isinstance(child.value, str):
            found.add(child.value)
        elif isinstance(child, ast.ImportFrom) and (child.module or "").startswith("torch"):
            found.update((child.module or "").split("."), (alias.name for alias in child.names))
    return {name for name in found if name.isidentifier() and name[0] == "_" and name[1:2].isalpha()}


def reached_from(module: str, record: str) -> set[str]:
    """Those that a record's wrappers read, themselves or through the functions and classes that they use."""
    assignments = [node for node in _tree(module).body if isinstance(node, ast.Assign)]
    waiting, seen = [(module, node) for node in assignments if ast.unparse(node.targets[0]) == record], set()
    while waiting:
        home, node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += _definitions_used(home, node)
    return {name for node in seen for name in spelled_in(node)}


def _definitions_used(home: str, node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for child in ast.walk(node):
        if isinstance(child, (ast.Name, ast.Attribute)):
            first, dot, rest = ast.unparse(child).partition(".")
            if not (first + rest).replace(".", "").isidentifier():
                continue
            module, _, name = (_imports(home).get(first, f"{home}.{first}") + dot + rest).rpartition(".")
            if module.startswith("fsdp_compat.") and name in _definitions(module):
                yield module, _definitions(module)[name]


@functools.cache
def _tree(module: str) -> ast.Module:
    stem = Path(ROOT, *module.split("."))
    paths = [path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()]
    return ast.parse(paths[0].read_bytes() if paths else "")


@functools.cache
def _imports(module: str) -> dict[str, str]:
    statements = (node for node in ast.walk(_tree(module)) if isinstance(node, ast.ImportFrom))
    return {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in statements for alias in node.names}


@functools.cache
def _definitions(module: str) -> dict[str, ast.AST]:
    """Functions, classes and tables. A wrapper that names another record does not run that record's code."""
    found: dict[str, ast.AST] = {}
    for node in _tree(module).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found[node.name] = node
        elif isinstance(node, ast.Assign) and not ast.unparse(node.value).startswith("Patch("):
            found[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = node
    return found
