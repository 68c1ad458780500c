"""What the guard asks of the store when ranks disagree, with a real store and threads as its clients."""

import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from benchmarks.cost.figure import Figure
from fsdp_compat.ranks.rendezvous import Meeting
from fsdp_compat.tools.guard.channel import Channel
from fsdp_compat.tools.guard.step import Step


class Counting:
    def __init__(self, store: dist.Store) -> None:
        self.store, self.calls = store, 0

    def __getattr__(self, name: str):
        self.calls += 1
        return getattr(self.store, name)


def calls_of_a_rank(ranks: int) -> int:
    """For one meeting with a long wait, a warning and a mismatch. How often a rank polls depends on time alone."""
    store = dist.HashStore()

    def client(rank: int) -> int:
        def meet(patience, topic: str) -> Meeting:
            patience(11.0, 1)
            return Meeting.DIFFERED

        notes = Counting(store)
        channel = Channel(types.SimpleNamespace(notes=notes, held=0, meet=meet), range(ranks), rank, timeout=600)
        assert len(channel.meet(Step(str(rank), "gathers", {}))) == ranks
        return notes.calls

    with ThreadPoolExecutor(ranks) as pool:
        return max(pool.map(client, range(ranks)))


def figures() -> Iterator[Figure]:
    calls = {ranks: calls_of_a_rank(ranks) for ranks in (8, 64, 512)}
    yield Figure("The guard's store calls of one rank, 512 / 8 ranks", calls[512] / calls[8], 1.2, str(calls))
