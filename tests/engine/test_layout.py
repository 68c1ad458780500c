"""Only `fsdp_compat.fsdp` reads torch's private names. `nox -s lint` checks that imports run one way."""

import ast

import pytest
import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp

import stacks
from fsdp_compat.engine import verified
from tests.lint.guesses import guesses_in
from tests.upstream import private_names

pytestmark = pytest.mark.quick

EXEMPT = {
    "fsdp_compat/fsdp/": "the adapter",
    "fsdp_compat/rig/": "it makes torch run on devices that torch does not expect, and no patch uses it",
    "fsdp_compat/scenarios/": "a test must not see FSDP through the code that it tests",
    "fsdp_compat/tools/guard/names.py": "it looks for nn.Module's `_call_impl` in the call stack",
}
NOT_TORCHS = {"_config", "_make", "_replace", "_save", "_schedulers"}  # the standard library's, or Hugging Face's


def read_in(path):
    """A target's name is declared, not read: the engine checks it before the patch goes in."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Wrap":
            del node.args[:2]
    return private_names.spelled_in(tree, in_text=True)


def is_a_hidden_branch(node):
    if isinstance(node, (ast.For, ast.comprehension)):
        return isinstance(node.iter, ast.IfExp) and ast.unparse(node.iter.orelse) in ("()", "[]")
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp)


def test_a_branch_is_written_as_an_if():
    assert any(map(is_a_hidden_branch, ast.walk(ast.parse("for x in xs if wanted else (): pass"))))
    files = [path for folder in ("fsdp_compat", "patches") for path in (stacks.ROOT / folder).rglob("*.py")]
    assert [path for path in files if any(map(is_a_hidden_branch, ast.walk(ast.parse(path.read_bytes()))))] == []


def test_private_names_stay_in_the_adapter():
    # nn.Module's own, such as `_parameters`, are as settled as its public names.
    private = verified.names_in("torch") - set(dir(torch.nn.Module())) - NOT_TORCHS | {"_call_impl"}
    files = [path for folder in ("fsdp_compat", "patches") for path in (stacks.ROOT / folder).rglob("*.py")]
    found = {str(path.relative_to(stacks.ROOT)): read_in(path) & private for path in files}
    assert {name: names for name, names in found.items() if names and not name.startswith(tuple(EXEMPT))} == {}
    assert all(any(names for name, names in found.items() if name.startswith(start)) for start in EXEMPT)


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        ("from inspect import getsource", ["source text"]),
        ("getattr(forward, '__code__')", ["bytecode"]),
        ("function.__closure__", ["a closure"]),
        ("inspect.stack()", ["a stack frame"]),
        ("import gc", ["the heap"]),
        ("if meeting is Meeting.MISSED: pass", ["a clock"]),
        ("from re import search", ["a pattern for names"]),
        ("torch.stack(inspect.signature(forward))", []),
    ],
)
def test_lint_finds_each_kind_of_guess(source, kinds):
    assert [kind for _, kind in guesses_in(source)] == kinds


def test_no_two_classes_share_a_name():
    homes = {}
    for path in (path for folder in ("fsdp_compat", "patches") for path in (stacks.ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes.setdefault(node.name, set()).add(str(path.relative_to(stacks.ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
