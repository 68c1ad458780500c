"""What the guard's messages share."""

from collections.abc import Iterable
from itertools import groupby

TIMEOUT_VARIABLE = "FSDP_COMPAT_GUARD_TIMEOUT"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2` or `ranks 0-5, 7`."""
    ordered = sorted(ranks)
    parts = []
    for _, numbered in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in numbered]
        parts += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)
