"""How much more host memory one rank can use."""

import contextlib
import math
import os
from pathlib import Path

# The limit, the use, and the key of the file cache in memory.stat, for cgroups v2 and v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_host_bytes() -> float:
    """This rank's share of what the machine and its container have free; infinite where that is not known."""
    free = math.inf
    with contextlib.suppress(OSError, KeyError, ValueError):
        free = _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    for folder, limit, used, cache in _CGROUPS:
        with contextlib.suppress(OSError, KeyError, ValueError):  # no such hierarchy, or a limit of "max"
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            free = min(free, room + _figures(Path(folder, "memory.stat"))[cache])
    return free / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
