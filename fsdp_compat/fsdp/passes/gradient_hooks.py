"""Delays parameters' post-accumulate hooks: an optimizer may step from one, and must not step on zeros."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

_HELD = "_fsdp_compat_held_hooks"


@contextlib.contextmanager
def holding_hooks(shards: list[Any], shared: Any) -> Iterator[None]:
    """The shards' hooks do not run in the block. `shared` keeps the list for `take_held_hooks`."""
    tables = [(shard, dict(hooks)) for shard in shards if (hooks := shard._post_accumulate_grad_hooks)]
    for shard, _ in tables:
        shard._post_accumulate_grad_hooks.clear()
        vars(shared).setdefault(_HELD, {})[id(shard)] = shard
    try:
        yield
    finally:
        for shard, hooks in tables:
            shard._post_accumulate_grad_hooks.update(hooks)


def take_held_hooks(shared: Any) -> dict[int, Any]:
    """By id, the shards whose hooks are owed a call."""
    return vars(shared).pop(_HELD, {})


def run_hooks(shards: Iterable[Any]) -> None:
    import torch

    with torch.no_grad():
        for shard in shards:
            for hook in shard._post_accumulate_grad_hooks.values():
                hook(shard)
