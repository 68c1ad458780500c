"""Learns, without a wait in the save, whether the other ranks saved their shards too. Imports no torch at the top.

A rank that saves counts that in the store, under its place among the shards. Later it reads the next place's count: if
any place is missing, some rank that saved finds it so. Extra counts can hide a lone save, and never invent one.
"""

import collections
import contextlib
import json
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdp_compat.engine import settings
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.tensors import default_store
from fsdp_compat.fsdp.units import plain_name
from fsdp_compat.ranks.rendezvous import wait_briefly
from fsdp_compat.ranks.store import StoreLost, count, reaching_store, read, store_outlives_ranks

ID = "lone-save"
_LAST_SAVE = "fsdp_compat/shard-saves/last"
_LEFT, _LEFT_ITS_SHARDS = "left", "left its shards"
_SECONDS_FOR_PEERS_TO_LEAVE = 5.0


class ShardSave(NamedTuple):
    """A save of one rank's shards."""

    file: str
    ranks: list[int]  # that share those shards
    number: int  # each of them should have saved so many times by now
    may_wait: bool  # their turn to write may come after more steps, so only the job's end decides


class SaveTally:
    """One rank's saves, for the life of the default process group."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self.rank, self.process, self.thread = dist.get_rank(), os.getpid(), threading.get_ident()
        self.unconfirmed: dict[str, ShardSave] = {}  # by the key of the next place's count
        self._numbers: collections.Counter[str] = collections.Counter()
        self._saves_for_peers = False
        with _unless_store_is_gone():
            default_store().set(_left_key(self.rank), "")  # the store may be an earlier start's

    @property
    def due(self) -> dict[str, ShardSave]:
        """The saves that the other ranks must have followed by the next backward pass."""
        return {key: save for key, save in self.unconfirmed.items() if not save.may_wait}

    def count_save(self, peers: Peers, file: str | None, may_wait: bool = False) -> None:
        """`file` is given if it holds so much of the model that the other ranks must save theirs."""
        ranks = list(peers.shard_ranks())
        key = _place_key(ranks, self.rank, 1)
        with _unless_store_is_gone():
            default_store().add(_place_key(ranks, self.rank), 1)
            if file is None or self._saves_for_peers or key in self.due:
                return
            if self._is_confirmed(key):
                self._numbers[key] += 1
            self.unconfirmed[key] = save = ShardSave(file, ranks, self._numbers[key], may_wait)
            default_store().set(_LAST_SAVE, json.dumps(save))

    def note_save_for_peer(self) -> None:
        """A rank that writes other ranks' shards expects no saves of them."""
        self._saves_for_peers = True
        self.unconfirmed.clear()
        with _unless_store_is_gone():
            default_store().set(_LAST_SAVE, "")

    def check_after_reduction(self, reduced: list[Peers]) -> None:
        """Ranks that have reduced gradients with this one are past their own save."""
        with _unless_store_is_gone():
            for key, save in self.due.items():
                peers = next((peers for peers in reduced if list(peers.shard_ranks()) == save.ranks), None)
                if not self._is_confirmed(key) and peers:
                    peers.wait_for_device()
                    if not self._is_confirmed(key):
                        default_store().set(_LAST_SAVE, "")
                        raise self._refusal(key, "by the next backward pass")

    def leave(self) -> None:
        """Raise if all ranks have come to their end, and some without a save. No rank but the saver waits for that."""
        import torch.distributed as dist

        staying = list(range(dist.get_world_size()))

        def is_decided() -> bool:
            if all(map(self._is_confirmed, list(self.unconfirmed))):
                return True
            while staying and read(default_store(), _left_key(staying[-1])):
                staying.pop()
            return not staying

        with _unless_store_is_gone():
            # `set` expects no answer, so it is quiet too if rank 0 has ended and taken the store with it.
            default_store().set(_left_key(self.rank), _LEFT_ITS_SHARDS if self._makes_up_for_save() else _LEFT)
            wait_briefly(is_decided, _SECONDS_FOR_PEERS_TO_LEAVE, len(staying))
            for key in list(self.unconfirmed):
                if not staying and not self._is_confirmed(key):
                    raise self._refusal(key, "before they ended", self._join_rescue(self.unconfirmed[key]))

    def _makes_up_for_save(self) -> bool:
        """The weights would end with this process, so it writes its shards if it sees that a peer has saved alone."""
        if not store_outlives_ranks() or not (text := read(default_store(), _LAST_SAVE)):
            return False
        save = ShardSave(*json.loads(text))
        if self.rank not in save.ranks or count(default_store(), _place_key(save.ranks, self.rank)) >= save.number:
            return False
        return _write_shards(f"{save.file}.rank{self.rank}")

    def _join_rescue(self, save: ShardSave) -> str:
        notes = (read(default_store(), _left_key(rank)) for rank in save.ranks if rank != self.rank)
        if all(note == _LEFT_ITS_SHARDS for note in notes) and _write_shards(f"{save.file}.rank{self.rank}"):
            return f" So that the weights are not lost, each rank has written its last shards to {save.file}.rankN."
        return ""

    def _is_confirmed(self, key: str) -> bool:
        if key in self.unconfirmed and count(default_store(), key) >= self.unconfirmed[key].number:
            del self.unconfirmed[key]
        return key not in self.unconfirmed

    def _refusal(self, key: str, when: str, rescue: str = "") -> FsdpCompatError:
        save = self.unconfirmed.pop(key)
        self._numbers[key] -= 1  # a script may catch the error, and go on to save rightly
        return FsdpCompatError(
            f"{save.file} holds only rank {self.rank}'s shards of the weights or of the optimizer's state, one part in "
            f"{len(save.ranks)}, and other ranks had not saved theirs {when}.{rescue} Gather on every rank, and save "
            "rank 0's result: use accelerator.get_state_dict(model), or torch.distributed.checkpoint's get_state_dict "
            "with full_state_dict=True. Or call save_pretrained or accelerator.save_state on every rank. If you mean "
            f"to save one rank's part, set {settings.DISABLE}={ID}."
        )


tallies: "weakref.WeakKeyDictionary[Any, SaveTally]" = weakref.WeakKeyDictionary()  # by the default group


def _write_shards(file: str) -> bool:
    import torch

    models = outermost_units()[::-1]
    states = [{plain_name(name): p.detach() for name, p in model.named_parameters()} for model in models]
    if not states:
        return False
    try:
        with open(file, "xb") as stream:
            torch.save(states[0] if len(states) == 1 else states, stream)
    except OSError:  # the saver's folder may be on another machine
        return False
    return True


@contextlib.contextmanager
def _unless_store_is_gone() -> Iterator[None]:
    """Rank 0 may end, and the store with it, while a slower rank still has to save."""
    with contextlib.suppress(StoreLost), reaching_store():
        yield


def _place_key(ranks: list[int], rank: int, further: int = 0) -> str:
    """Replicas share theirs, since any of them may save a shard."""
    return f"fsdp_compat/shard-saves/{(ranks.index(rank) + further) % len(ranks)}-of-{len(ranks)}"


def _left_key(rank: int) -> str:
    return f"fsdp_compat/shard-saves/left/{rank}"
