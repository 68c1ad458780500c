"""The pinned stacks of stacks.txt, and which of them this interpreter is."""

import importlib.metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
_ROWS = [line.partition("#")[0].split() for line in (ROOT / "stacks.txt").read_text().splitlines()]
PINS = {row[0]: row[1:] for row in _ROWS if row}
# A push is tested on these, which between them can run every scenario. The others are tested weekly.
ON_PUSH = ("latest", "clients", "v4.57", "v4.44")


def _is_installed(pin):
    package, _, version = pin.partition("==")
    try:
        return not version or importlib.metadata.version(package).partition("+")[0] == version
    except importlib.metadata.PackageNotFoundError:
        return False


def current():
    """The stack's name, or None in any other environment."""
    installed = [name for name, pins in PINS.items() if all(map(_is_installed, pins))]
    return max(installed, key=lambda name: len(PINS[name]), default=None)  # one stack may hold another
