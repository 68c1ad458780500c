"""How much memory this process can still get. psutil reports the host's, whatever a container or Slurm allows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files with the limit and the usage, and the prefix of the lines in memory.stat that count subgroups too.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "memory.max", "memory.current", ""


def available() -> int:
    return min([psutil.virtual_memory().available, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # The limit may be on any group above this one, and a container may see its own as the root.
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # not mounted, or the limit is "max"
                yield _left_in(folder, *(_VERSION_1 if controllers else _VERSION_2))


def _left_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    """The usage counts cached files, which the kernel drops when it needs the room."""
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached
