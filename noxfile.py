"""The project's commands. Each stack of stacks.txt gets one environment, built with uv and shared by all commands."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from stacks import ON_PUSH, PINS, ROOT
from tests.matrix.edges import EDGES

nox.options.default_venv_backend = "none"
nox.options.sessions = ["quick"]

UV = [sys.executable, "-m", "uv", "--quiet"]
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis", "sentencepiece", "uv", "psutil", "wrapt"]
LINT_TOOLS = ["ruff==0.17.8", "mypy==2.5.0", "import-linter==2.18", "packaging", "wrapt"]
PYTEST = ["-m", "pytest", "-q", "--numprocesses=2", "--dist=worksteal"]  # one job's waits are the other's time
PYTHONS = {"v5.17": "3.12", "v5.6": "3.12"}  # the others take 3.11, the last that the oldest stack has wheels for
MAIN_STACKS = ("latest", "v4.57")
each_main_stack = nox.parametrize("stack", [nox.param(name, id=name) for name in MAIN_STACKS])
each_stack = nox.parametrize("stack", [nox.param(name, id=name) for name in PINS])


def environment(session: nox.Session, name: str, requirements: list[str]) -> str:
    """The Python of an environment under .nox that has these requirements."""
    folder = ROOT / ".nox" / name
    python = str(folder / "bin" / "python")
    if not os.path.exists(python):
        session.run(*UV, "venv", "--python", PYTHONS.get(name, "3.11"), str(folder))
    session.run(*UV, "pip", "install", "--python", python, *requirements)
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # without cached bytecode each import of torch takes thrice as long
    session.env["PYTHONPATH"] = str(ROOT)
    return python


def stack_python(session: nox.Session, stack: str) -> str:
    return environment(session, stack, [*PINS[stack], *TEST_TOOLS])


def run_each(session: nox.Session, commands: dict[str, list[str]]) -> None:
    """Run all the commands, and only then fail with the names of those that did."""
    failed = []
    for name, command in commands.items():
        try:
            session.run(*command)
        except nox.command.CommandFailed:
            failed.append(name)
    if failed:
        session.error(f"failed: {', '.join(failed)}")


@nox.session
def quick(session: nox.Session) -> None:
    """Test the engine, and one job for each patch, on the newest stack."""
    session.run(stack_python(session, "latest"), *PYTEST, "-m", "quick", *session.posargs)


@nox.session
@nox.parametrize("stack", [nox.param(name, id=name) for name in ON_PUSH])
def push(session: nox.Session, stack: str) -> None:
    """Run the tests that are not marked `long`, except those that `quick` runs."""
    markers = "not long and not quick" if stack == "latest" else "not long"
    session.run(stack_python(session, stack), *PYTEST, "-m", markers, "--durations=20", *session.posargs)


@nox.session
@each_stack
def tests(session: nox.Session, stack: str) -> None:
    """Run all the tests on one stack. Arguments after `--` go to pytest."""
    success = [0, 5] if session.posargs else [0]  # 5: the arguments select no test of this stack
    session.run(stack_python(session, stack), *PYTEST, *session.posargs, success_codes=success)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code and mypy on the source, and check for guesses, the layers and COMPATIBILITY.md."""
    python = environment(session, "lint", LINT_TOOLS)
    modules = ["ruff check .", "ruff format --check .", "mypy", "tests.lint.guesses", "tests.matrix.render --check"]
    checks = {words: [python, "-m", *words.split()] for words in modules}
    checks["lint-imports"] = [str(Path(python).with_name("lint-imports")), "--no-cache"]
    run_each(session, checks)


@nox.session
@each_stack
def matrix(session: nox.Session, stack: str) -> None:
    """Measure every scenario on one stack's CPU ranks and simulation. After `--`: ids, jobs or `--patched`."""
    session.notify("compatibility", [])
    columns = ["gloo", "sim", "sim --variant offload", "sim --variant fp16", "sim --variant meta"]
    if stack not in MAIN_STACKS:
        columns = ["gloo"]
    measure = [stack_python(session, stack), "-m", "tests.matrix.measure", stack, "--workers=2", *session.posargs]
    run_each(session, {column: [*measure, "--backend", *column.split()] for column in columns})


@nox.session
def clients(session: nox.Session) -> None:
    """Measure the table of clients, or the rows that have the text after `--`."""
    session.notify("compatibility", [])
    for stack in ("clients", "v4.57"):
        session.run(stack_python(session, stack), "-m", "tests.matrix.tables", "clients", *session.posargs)


@nox.session
def layouts(session: nox.Session) -> None:
    """Measure the table of layouts by task, or the rows that have the text after `--`."""
    session.notify("compatibility", [])
    measure = ["-m", "tests.matrix.tables", "layouts", *session.posargs]
    run_each(session, {stack: [stack_python(session, stack), *measure] for stack in ("latest", "v5.17", "v4.57")})


@nox.session
def lean(session: nox.Session) -> None:
    """Measure the table of quantization and optimizers, or the rows that have the text after `--`."""
    session.notify("compatibility", [])
    session.run(stack_python(session, "clients"), "-m", "tests.matrix.tables", "lean", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the scenarios and benchmarks on NCCL, with the libraries of the `python` on the path. Installs nothing."""
    session.run("python", "-m", "tests.matrix.gpu", *session.posargs, external=True)


@nox.session(name="leave-one-out")
def leave_one_out(session: nox.Session) -> None:
    """Run each patch's first case with each other patch off, or those of the patch ids after `--`."""
    session.run(stack_python(session, "latest"), "-m", "tests.matrix.leave_one_out", *session.posargs)


@nox.session
@each_stack
def fingerprints(session: nox.Session, stack: str) -> None:
    """Record one stack's targets as verified."""
    session.run(stack_python(session, stack), "-m", "tests.upstream.fingerprints")


@nox.session
def drift(session: nox.Session) -> None:
    """Install the newest releases, and name the patches whose targets have changed."""
    newest = ["--upgrade", *(pin.partition("==")[0] for pin in PINS["latest"]), "psutil", "wrapt"]
    session.run(environment(session, "drift", newest), "-m", "tests.upstream.drift")


@nox.session
@nox.parametrize("stack", [nox.param(name, id=name) for name in (*MAIN_STACKS, "clients")])
def differential(session: nox.Session, stack: str) -> None:
    """Look for harm in 500 drawn jobs, or in those of the seeds after `--`."""
    session.run(stack_python(session, stack), "-m", "tests.differential", *session.posargs)


@nox.session
def edges(session: nox.Session) -> None:
    """Measure the scenarios on the releases of tests/matrix/edges.txt, or those of the patch ids after `--`."""
    session.notify("compatibility", [])
    failed = []
    for edge in EDGES:
        if patch_ids := [name for name in edge.patch_ids if name in (session.posargs or edge.patch_ids)]:
            try:
                python = environment(session, "edge", [*edge.pins, *TEST_TOOLS])
                session.run(python, "-m", "tests.matrix.measure", edge.name, "--backend", "gloo", *patch_ids)
            except nox.command.CommandFailed:
                failed.append(edge.name)
    if failed:
        session.error(f"broken, or not installable: {', '.join(failed)}")


@nox.session
def compatibility(session: nox.Session) -> None:
    """Write COMPATIBILITY.md from the patch records and the matrix's results."""
    session.run(environment(session, "lint", LINT_TOOLS), "-m", "tests.matrix.render")


@nox.session
def cost(session: nox.Session) -> None:
    """Measure what the patches cost, or only the benchmarks named after `--`."""
    every = ["cache", "t5", "peak", "import", "step", "wrap", "generate", "host", "save", "ranks", "export"]
    names = session.posargs or every
    for stack, chosen in {"v4.54": {"cache"}, "latest": set(names) - {"cache"}}.items():
        if here := [name for name in names if name in chosen]:
            session.run(stack_python(session, stack), "-m", "tests.benchmarks.cost", *here)
