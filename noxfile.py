"""The project's commands. Each stack of stacks.txt gets its own environment, built with uv."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tests"))
from stacks import PINS

nox.options.default_venv_backend = "uv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["tests"]

TEST_TOOLS = ["wrapt", "packaging", "pytest", "hypothesis", "sentencepiece", "uv"]
each_stack = nox.parametrize("stack", [nox.param(name, id=name) for name in PINS])


def install_stack(session, stack):
    session.install("--quiet", *PINS[stack], *TEST_TOOLS)
    # Without cached bytecode every import of torch takes three times as long.
    session.env["PYTHONDONTWRITEBYTECODE"] = None


@nox.session
@each_stack
def tests(session, stack):
    """Run the tests on one stack. Arguments after `--` go to pytest."""
    install_stack(session, stack)
    no_test_selected = [5] if session.posargs else []
    session.run("python", "-m", "pytest", "-q", *session.posargs, success_codes=[0, *no_test_selected])


@nox.session
def lint(session):
    """Run ruff on all code and mypy on the source."""
    session.install("--quiet", "ruff==0.17.8", "mypy==2.5.0", "packaging")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
