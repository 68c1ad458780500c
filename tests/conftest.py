import argparse
import os

import pytest

import stacks
from fsdp_compat.rig.launcher import Job, Launcher, why_unavailable
from fsdp_compat.tools.commands import verify as verify_command


def pytest_collection_modifyitems(config, items):
    """Keep the tests that name this stack. An unpinned environment runs those of the newest."""
    here = stacks.current() or "latest"
    kept, dropped = [], []
    for item in items:
        mark = item.get_closest_marker("stacks")
        names = mark.args if mark else ("latest",)
        if unknown := set(names) - set(stacks.PINS):
            raise pytest.UsageError(f"{item.nodeid} names stacks that stacks.txt lacks: {unknown}")
        (kept if here in names else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def launcher():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def device():
    """For tests whose jobs have `needs_device`."""
    if reason := why_unavailable("sim"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def on_ranks(launcher):
    """Run a function on real, patched ranks, demand that it ends well, and return each rank's result."""

    def run(function, *args, **options):
        outcome = launcher.run(Job(function, args, **options))
        assert outcome.right, f"{outcome}\n{outcome.log}"
        return outcome.values

    return run


@pytest.fixture(scope="session")
def verifying_launcher():
    from fsdp_compat.tools.verify.procedure import launching

    with launching() as launcher:
        yield launcher


@pytest.fixture
def verify(verifying_launcher, tmp_path, monkeypatch):
    """Run the `verify` command's words in `tmp_path`, on ranks that have the libraries loaded already."""
    from fsdp_compat.tools.verify import procedure

    def run(*words, bisects=False):
        monkeypatch.chdir(tmp_path)
        verify_command.configure(parser := argparse.ArgumentParser())
        options = parser.parse_args(["--log", "--timeout=120", *["--no-bisect"] * (not bisects), *map(str, words)])
        report = procedure.verify(verify_command.script_words(options), options, verifying_launcher)
        print(report)
        return report

    return run


@pytest.fixture
def script(tmp_path):
    """Write `train.py` for the `verify` fixture."""

    def write(text):
        (tmp_path / "train.py").write_text(text)
        return "train.py"

    return write
