"""What one of many ranks asks of the store in the guard, and what it receives in an optimizer save."""

import pickle
import tempfile
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch.distributed as dist

from fsdp_compat.ranks.rendezvous import Meeting
from fsdp_compat.tools.guard.channel import Channel
from fsdp_compat.tools.guard.step import Step
from tests.benchmarks.cost.figure import Figure


class Counting:
    def __init__(self, store: dist.Store) -> None:
        self.store, self.calls = store, 0

    def __getattr__(self, name: str):
        self.calls += 1
        return getattr(self.store, name)


def calls_of_a_rank(ranks: int) -> int:
    """For one meeting of threads with a long wait, a warning and a mismatch. Polls depend on time alone."""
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


def bytes_from_each_rank(ranks: int, layers: int) -> int:
    """Of Python objects, in a full save of an FSDP2 optimizer. The other ranks are fake, and answer alike."""
    import torch
    from accelerate.utils import save_fsdp_optimizer
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_gather_object(values: list, value: object, group: object = None) -> None:
        sizes.append(len(pickle.dumps(value)))
        values[:] = [value] * len(values)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model, sizes = torch.nn.Sequential(*(torch.nn.Linear(4, 512) for _ in range(layers))), []
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    plugin, accelerator = types.SimpleNamespace(state_dict_type="FULL"), types.SimpleNamespace(_models=[])
    with mock.patch.object(dist, "all_gather_object", all_gather_object), tempfile.TemporaryDirectory() as folder:
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    dist.destroy_process_group()
    return sum(sizes)


def figures() -> Iterator[Figure]:
    calls = {ranks: calls_of_a_rank(ranks) for ranks in (8, 64, 512)}
    yield Figure("The guard's store calls of one rank, 512 / 8 ranks", calls[512] / calls[8], 1.2, str(calls))
    sent = {(ranks, layers): bytes_from_each_rank(ranks, layers) for ranks in (8, 64, 512) for layers in (2, 150)}
    what = "Bytes from each rank in an optimizer save, 512 ranks and 300 tensors / 8 and 4"
    yield Figure(what, sent[512, 150] / sent[8, 2], 1, str(sent))
