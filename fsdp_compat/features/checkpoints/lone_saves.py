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
from fsdp_compat.ranks.rendezvous import WAIT, patient_limit, wait_briefly
from fsdp_compat.ranks.store import StoreLost, count, reaching_store, read, store_is_a_server, store_outlives_ranks

ID = "lone-save"
_LAST_SAVE = "fsdp_compat/shard-saves/last"
_OWED_SAVE = "fsdp_compat/shard-saves/owed"  # one that the others had not followed when its rank ended
_LEFT, _LEFT_ITS_SHARDS = "left", "left its shards"


class ShardSave(NamedTuple):
    """A save of one rank's shards."""

    file: str
    rank: int
    ranks: list[int]  # that share those shards
    number: int  # each of them should have saved so many times by now
    may_wait: bool  # their turn to write may come after more steps, so only the job's end decides

    def is_followed(self, store: Any) -> bool:
        return count(store, _place_key(self.ranks, self.rank, 1)) >= self.number

    def refusal(self, when: str, more: str = "") -> FsdpCompatError:
        return FsdpCompatError(
            f"{self.file} holds only rank {self.rank}'s shards of the weights or of the optimizer's state, one part in "
            f"{len(self.ranks)}, and other ranks had not saved theirs {when}.{more} Gather on every rank, and save "
            "rank 0's result: use accelerator.get_state_dict(model), or torch.distributed.checkpoint's get_state_dict "
            "with full_state_dict=True. Or call save_pretrained or accelerator.save_state on every rank. If you mean "
            f"to save one rank's part, set {settings.DISABLE}={ID}."
        )


class JobEnd:
    """What a rank that has ended can learn of the others. It outlives the process group."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self._store, self._staying = default_store(), list(range(dist.get_world_size()))
        self._seconds = patient_limit()

    def is_decided(self) -> bool:
        """Raise if all ranks have ended, and a save is still owed."""
        save = _posted(self._store, _OWED_SAVE)
        if not save or save.is_followed(self._store):
            return True
        while self._staying and read(self._store, _left_key(self._staying[-1])):
            self._staying.pop()
        if self._staying:
            return False
        if not save.is_followed(self._store):  # the last of them may have saved just now
            raise save.refusal("before they ended", self._rescue(save))
        return True

    def see_out(self) -> None:
        """Keep the store up, which this rank hosts, until the others have saved or ended."""
        with _unless_store_is_gone():
            wait_briefly(self.is_decided, self._seconds, len(self._staying))
            if not self.is_decided() and (save := _posted(self._store, _OWED_SAVE)):
                raise save.refusal(f"{self._seconds:.0f} s after rank 0 ended", f" If they are only slow, set {WAIT}.")

    def _rescue(self, save: ShardSave) -> str:
        if all(read(self._store, _left_key(rank)) == _LEFT_ITS_SHARDS for rank in save.ranks if rank != save.rank):
            return f" So that the weights are not lost, those have written their last shards to {save.file}.rankN."
        return ""


class SaveTally:
    """One rank's saves, for the life of the default process group."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self.rank, self.process, self.thread = dist.get_rank(), os.getpid(), threading.get_ident()
        self.unconfirmed: dict[str, ShardSave] = {}  # by the key of the next place's count
        self._numbers: collections.Counter[str] = collections.Counter()
        self._saves_for_peers = False
        with _unless_store_is_gone():
            for key in (_left_key(self.rank), _OWED_SAVE):  # the store may be an earlier start's
                default_store().set(key, "")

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
            self.unconfirmed[key] = save = ShardSave(file, self.rank, ranks, self._numbers[key], may_wait)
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
                        del self.unconfirmed[key]
                        self._numbers[key] -= 1  # a script may catch the error, and go on to save rightly
                        raise save.refusal("by the next backward pass")

    def leave(self) -> JobEnd | None:
        """The last rank to end raises if a save is still owed. Returns what the store's host has yet to see out."""
        with _unless_store_is_gone():
            for key, save in list(self.unconfirmed.items()):
                if not self._is_confirmed(key):
                    default_store().set(_OWED_SAVE, json.dumps(save))
            # `set` expects no answer, so it is quiet too if rank 0 has ended and taken the store with it.
            default_store().set(_left_key(self.rank), _LEFT_ITS_SHARDS if self._makes_up_for_save() else _LEFT)
            ends_with_rank_0 = store_is_a_server() and not store_outlives_ranks()
            if ends_with_rank_0 and self.rank and not self.unconfirmed:
                return None
            end = JobEnd()
            if not end.is_decided() and ends_with_rank_0 and self.rank == 0:
                return end
        return None

    def _makes_up_for_save(self) -> bool:
        """The weights would end with this process, so it writes its shards if it sees that a peer has saved alone."""
        if not store_outlives_ranks() or not (save := _posted(default_store(), _LAST_SAVE)):
            return False
        if self.rank not in save.ranks or count(default_store(), _place_key(save.ranks, self.rank)) >= save.number:
            return False
        return _write_shards(f"{save.file}.rank{self.rank}")

    def _is_confirmed(self, key: str) -> bool:
        if key in self.unconfirmed and self.unconfirmed[key].is_followed(default_store()):
            del self.unconfirmed[key]
        return key not in self.unconfirmed


tallies: "weakref.WeakKeyDictionary[Any, SaveTally]" = weakref.WeakKeyDictionary()  # by the default group


def _posted(store: Any, key: str) -> ShardSave | None:
    text = read(store, key)
    return ShardSave(*json.loads(text)) if text else None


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
