"""Delays parameters' post-accumulate hooks: an optimizer may step from one, and must not step on zeros."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


def has_hooks(shard: Any) -> bool:
    return bool(shard._post_accumulate_grad_hooks)


@contextlib.contextmanager
def holding_hooks(shards: list[Any], owed: dict[int, Any]) -> Iterator[None]:
    """The shards' hooks do not run in the block. Those that have any are added to `owed`, by id."""
    tables = [(shard, dict(hooks)) for shard in shards if (hooks := shard._post_accumulate_grad_hooks)]
    for shard, _ in tables:
        shard._post_accumulate_grad_hooks.clear()
        owed[id(shard)] = shard
    try:
        yield
    finally:
        for shard, hooks in tables:
            shard._post_accumulate_grad_hooks.update(hooks)


def run_hooks(shards: Iterable[Any]) -> None:
    import torch

    with torch.no_grad():
        for shard in shards:
            for hook in shard._post_accumulate_grad_hooks.values():
                hook(shard)
