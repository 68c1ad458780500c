"""Compiles the training code with a few changes. Its files and line numbers stay as they are.

Every loop goes through `loops`, which can end it early. In the unsharded run, what the code asserts is left out, since
it may assert that the model is sharded, and its `isinstance` is the stand-in's.
"""

import ast
import importlib.machinery
from typing import Any

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.callers import is_installed, is_training_code


def enable(is_sharded: bool, keeps_assertions: bool) -> None:
    def source_to_code(original: Original, loader: Any, source: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_changed(loader):
            source = _Loops().visit(ast.parse(source, path))
            source = source if is_sharded else _Unsharded(keeps_assertions).visit(source)
            return compile(ast.fix_missing_locations(source), path, "exec", dont_inherit=True)
        return original(loader, source, path, *args, **kwargs)

    def get_code(original: Original, loader: Any, name: str) -> Any:
        """Changed code is neither read from the bytecode cache nor written to it."""
        if _is_changed(loader):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return original(loader, name)

    intercept(importlib.machinery.SourceFileLoader, "source_to_code", source_to_code)
    intercept(importlib.machinery.SourceFileLoader, "get_code", get_code)


def _is_changed(loader: Any) -> bool:
    if not is_training_code(loader.path, loader.name):
        return False
    source = loader.get_data(loader.path)
    # Compiling every installed package would be slow, and numba reads a function's bytecode.
    return (b"torch" in source or not is_installed(loader.path)) and b"numba" not in source


def _ours(module: str, name: str, place: ast.AST) -> ast.expr:
    """It needs no global, so a function still works where it is sent by value."""
    found = ast.parse(f"__import__('{__package__}.{module}', fromlist='_').{name}", mode="eval").body
    for node in ast.walk(found):
        ast.copy_location(node, place)
    return found


def _yields(loop: ast.AST) -> bool:
    """A generator's loop feeds the training loop, and must not run dry."""
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(loop))


class _Loops(ast.NodeTransformer):
    def visit_For(self, loop: ast.For) -> ast.AST:
        self.generic_visit(loop)
        if not _yields(loop):
            loop.iter = ast.Call(_ours("loops", "through", loop.iter), [loop.iter], [])
            ast.copy_location(loop.iter, loop.iter.func)
        return loop

    def visit_While(self, loop: ast.While) -> ast.AST:
        self.generic_visit(loop)
        if _yields(loop) or loop.orelse:
            return loop
        leave = ast.copy_location(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop.test)
        rounds = ast.copy_location(ast.Call(_ours("loops", "rounds", loop.test), [], []), loop.test)
        return ast.copy_location(ast.For(ast.Tuple([], ast.Store()), rounds, [leave, *loop.body], []), loop)


class _Unsharded(ast.NodeTransformer):
    def __init__(self, keeps_assertions: bool) -> None:
        self._keeps_assertions = keeps_assertions

    def visit_Assert(self, statement: ast.Assert) -> ast.AST:
        if self._keeps_assertions:
            return self.generic_visit(statement)
        # The test is still evaluated, for what it may do or assign.
        attempt = ast.Expr(self.visit(statement.test))
        ignore = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [ast.Pass()])
        return ast.copy_location(ast.Try([attempt], [ignore], [], []), statement)

    def visit_If(self, statement: ast.If) -> ast.AST:
        asks_type = any(isinstance(node, ast.Name) and node.id == "isinstance" for node in ast.walk(statement.test))
        names_fsdp = any(name in ast.unparse(statement.test) for name in ("FSDP", "FullySharded", "DTensor"))
        if asks_type and names_fsdp and isinstance(statement.body[0], ast.Raise) and not self._keeps_assertions:
            statement.body = [ast.Pass()]
        return self.generic_visit(statement)

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        if isinstance(call.func, ast.Name) and call.func.id == "isinstance":
            call.func = _ours("disguise", "is_instance", call.func)
        return call
