"""Keeps the ranks on one branch when something can fail on only some of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.problems import FsdpCompatError


def from_every_rank(value: Any, group: Any = None) -> list[Any]:
    """Each rank's picklable value, in the group's order. A collective."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):
        dist.all_gather_object(values, value, group=group)
    return values


def raise_together(problem: str | None, group: Any = None) -> None:
    """Raise FsdpCompatError on every rank if any rank has a problem. A collective."""
    problems = from_every_rank(problem, group)
    found = [text for text in problems if text]
    if found:
        ranks = [str(rank) for rank, text in enumerate(problems) if text == found[0]]
        where = "" if len(ranks) == len(problems) else f" (seen on rank {', '.join(ranks[:8])})"
        raise FsdpCompatError(found[0] + where)


@contextlib.contextmanager
def failing_together(what: str, group: Any = None) -> Iterator[None]:
    """If the block raises on any rank, raise on all of them. The block itself must hold no collective."""
    try:
        yield
    except Exception as error:
        raise_together(f"{what}: {type(error).__name__}: {error}", group)
    else:
        raise_together(None, group)
