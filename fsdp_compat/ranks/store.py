"""What the default process group's store can do, and how to read it. Imports no torch at the top."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.tensors import default_store

_NEVER_STORED = "00"


class StoreLost(FsdpCompatError):
    """The store no longer answers."""


def has_store() -> bool:
    """MPI has none: torch keeps a placeholder whose methods all raise, or on older releases nothing."""
    import torch.distributed as dist

    return type(_innermost()) not in (dist.Store, type(None))


def store_is_a_server() -> bool:
    """Can the ranks meet in it in every step? A file grows with each write, deletions included."""
    import torch.distributed as dist

    return isinstance(_innermost(), dist.TCPStore)


def store_outlives_ranks() -> bool:
    """Does torchrun's agent host it? Otherwise it may end with rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def read(store: Any, key: str) -> str:
    """An unset key reads as empty. `get` would block then, `add(key, 0)` is a write, and old torch has no `check`."""
    return store.compare_set(key, _NEVER_STORED, _NEVER_STORED).decode().removeprefix(_NEVER_STORED)


def count(store: Any, key: str) -> int:
    return int(read(store, key) or 0)


@contextlib.contextmanager
def reaching_store() -> Iterator[None]:
    """Use it for a block in which only the store can raise torch's RuntimeError."""
    try:
        yield
    except FsdpCompatError:
        raise
    except RuntimeError as error:
        raise StoreLost(
            "This rank needs the process group's store to agree with its peers, and the store is gone. It lives in "
            "rank 0, or in the launcher on its machine: look there for an error. If rank 0 has only finished first, "
            "end the script with torch.distributed.barrier() on every rank."
        ) from error


def _innermost() -> Any:
    import torch.distributed as dist

    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
