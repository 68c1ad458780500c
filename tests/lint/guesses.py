"""Keeps guesses out of the code that runs in a job: `python -m tests.lint.guesses`. See docs/writing-a-patch.md."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUNTIME = ("patches", *(f"fsdp_compat/{layer}" for layer in ("engine", "fsdp", "ranks", "features")))
# For each kind of guess: the modules, and the names in any module or object, that it takes.
BANNED = {
    "source text": ({"ast", "linecache", "tokenize"}, {"getsource", "getsourcelines", "findsource"}),
    "bytecode": ({"dis"}, {"__code__", "co_names", "co_consts", "co_varnames", "co_code"}),
    "a closure": (set(), {"__closure__", "cell_contents", "getclosurevars"}),
    "a stack frame": ({"traceback"}, {"_getframe", "currentframe", "getouterframes", "f_back", "f_code", "tb_frame"}),
    "the heap": ({"gc"}, set()),
    "a clock": ({"time", "datetime"}, {"MISSED"}),
    "a pattern for names": ({"re", "fnmatch"}, set()),
}
_READER = ("source text", "bytecode", "a closure")
ALLOWED = {
    # The one guess: the reader of `forward`, which plans an automatic wrap before anything has run.
    "fsdp_compat/features/wrapping/forward_uses.py": _READER,
    "fsdp_compat/features/wrapping/syntax.py": _READER,
    # These look at this package's code or at the patched library's, and never at the job.
    "fsdp_compat/engine/aliases.py": ("bytecode",),
    "fsdp_compat/engine/signatures.py": ("bytecode", "a closure"),
    "fsdp_compat/engine/verified.py": ("source text", "bytecode"),
    "fsdp_compat/fsdp/dynamo.py": ("bytecode",),
    # Waits, which end in an error when their time is up.
    "fsdp_compat/ranks/": ("a clock",),
    # They parse names that this package or a library has written.
    "fsdp_compat/engine/settings.py": ("a pattern for names",),
    "fsdp_compat/features/checkpoints/": ("a pattern for names",),
    # They apply the patterns that a model's class declares.
    "fsdp_compat/features/loading/blank_weights.py": ("a pattern for names",),
    "fsdp_compat/features/training/precision/declared.py": ("a pattern for names",),
    "fsdp_compat/features/wrapping/fsdp1.py": ("a pattern for names",),
}


def guesses_in(source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        modules, names = set(), set()
        match node:
            case ast.Import(names=aliases):
                modules = {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                modules, names = {module}, {alias.name for alias in aliases}
            case ast.Attribute(value=ast.Name(id="inspect"), attr="stack"):
                names = {"currentframe"}
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                names = {name}
        for kind, (banned_modules, banned_names) in BANNED.items():
            if modules & banned_modules or names & banned_names:
                yield node.lineno, kind


def main() -> int:
    found = []
    for path in sorted(path for folder in RUNTIME for path in (ROOT / folder).rglob("*.py")):
        name = path.relative_to(ROOT).as_posix()
        allowed = [kind for start, kinds in ALLOWED.items() if name.startswith(start) for kind in kinds]
        guesses = guesses_in(path.read_text(encoding="utf-8"))
        found += [f"{name}:{line}: a patch may not act on {kind}" for line, kind in guesses if kind not in allowed]
    print("\n".join(found) or "No guesses.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
