"""`torch.save(model.state_dict(), path)` on rank 0 writes that rank's shards, and says nothing.

One rank cannot gather, and each rank may rightly save its own shards. So the save goes ahead, and the rank that made it
raises if its peers have not followed by the end of the next backward pass. If none comes, the last rank to end raises.
A script that shards by hand may write copies in turns, so for those only the end counts. Delete this patch when torch
reports such a save.
"""

import atexit
import io
import logging
import os
import sys
import threading
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.checkpoints.lone_saves import ID, JobEnd, SaveTally, tallies
from fsdp_compat.features.optimizers.pairing import recording
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel, live_models
from fsdp_compat.fsdp.states import reduces_gradients
from fsdp_compat.fsdp.tensors import is_in_backward, when_backward_ends
from fsdp_compat.fsdp.units import is_fsdp1
from fsdp_compat.fsdp.weights.local_shards import shards_by_peers
from fsdp_compat.ranks.rendezvous import has_peers
from fsdp_compat.ranks.store import has_store

C10D = "torch.distributed.distributed_c10d"
HAS_SHARDS = Demand()
_undecided: list[JobEnd] = []


def start_tally(_: object) -> None:
    import torch.distributed as dist

    if has_peers() and has_store() and dist.group.WORLD not in tallies:
        tallies[dist.group.WORLD] = tally = SaveTally()
        marks.on_undo(ID, tally, lambda _: tallies.clear())
        HAS_SHARDS.turn_on()


def current_tally() -> SaveTally | None:
    """A forked child has none, since it must not use its parent's connection to the store."""
    if not tallies:
        return None
    import torch.distributed as dist

    tally = tallies.get(dist.group.WORLD) if dist.is_initialized() else None
    return tally if tally and tally.process == os.getpid() else None


def accelerate_shards() -> bool:
    """Then the script is written as for one process, where a rank has no files of its own."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return state is not None and state._shared_state.get("distributed_type") == "FSDP"


def count_save(saved: object, file: Any) -> None:
    """Another thread's save may come at any time, and a buffer or a single tensor is no checkpoint."""
    tally = current_tally()
    if not tally or tally.thread != threading.get_ident():
        return
    if isinstance(file, io.BytesIO) or not isinstance(saved, dict | list | tuple):
        return
    from fsdp_compat.features.checkpoints.saved_shards import SavedTensors

    tensors = SavedTensors(saved)
    name = str(file if isinstance(file, str | os.PathLike) else getattr(file, "name", "The file"))
    for model in outermost_units():
        if tensors.is_plain and not is_fsdp1(model):
            continue
        for peers, shards in shards_by_peers(model).items():
            if not tensors.is_plain and tensors.has_part_of_peer(shards):
                tally.note_save_for_peer()
            if tensors.holds_most_of(shards):
                note(ID, "this rank has saved its shards, so the others must save theirs")
                tally.count_save(peers, name, may_wait=not accelerate_shards() and tensors.is_snapshot_of(shards))
            elif tensors.may_hold(shards):
                tally.count_save(peers, None)
    for record in live_models():
        if check := record.handlers.get(SaveCheck):
            check.listen_if_needed()


class SaveCheck(Handler):
    """It gets events only between a save of shards and its check."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self._began_after_save = False
        self.listen_if_needed()

    def listen_if_needed(self) -> None:
        tally = current_tally()
        self._began_after_save = False
        self.events = set(self.own_events() if tally and tally.due else ())
        self.model.list_listeners()

    def backward_begun(self) -> None:
        self._began_after_save = True

    def after_backward(self) -> None:
        if self._began_after_save and is_in_backward():
            when_backward_ends(self._check)  # the other handlers' collectives come first

    def _check(self) -> None:
        try:
            if tally := current_tally():
                tally.check_after_reduction(self._reduced())
        finally:
            self.listen_if_needed()

    def _reduced(self) -> list[Any]:
        """A pass that gave no weight a gradient may have held no collective."""
        if not all(reduces_gradients(self.root)):
            return []
        found = shards_by_peers(self.model.module).items()
        return [peers for peers, shards in found if any(shard.has_gradient for shard in shards)]


def torch_save(original: Original, obj: object, f: Any) -> None:
    count_save(obj, f)
    return original(obj, f)


def save_file(original: Original, tensors: Any, filename: Any) -> None:
    count_save(tensors, filename)
    return original(tensors, filename)


def leave() -> None:
    if tally := current_tally():
        tallies.clear()
        if end := tally.leave():
            _undecided.append(end)
            marks.on_undo(ID, end, lambda _: _undecided.clear())


def init_process_group(original: Original, *args: Any, **kwargs: Any) -> None:
    _undecided.clear()  # the old store would keep its port, and hand the new group the old addresses
    original(*args, **kwargs)


def destroy_process_group(original: Original, group: Any = None) -> None:
    import torch.distributed as dist

    try:
        if group is None or group is dist.group.WORLD:
            leave()
    finally:
        original(group)


@atexit.register  # early, so that it runs after the script's own handlers
def leave_at_exit() -> None:
    try:
        leave()
        if _undecided and not hasattr(sys, "last_value"):  # after an error, the others may be waiting for this rank
            _undecided.pop().see_out()
    except FsdpCompatError as error:  # Python would print it, and end with status 0
        print(f"FsdpCompatError: {error}", file=sys.stderr, flush=True)
        logging.shutdown()
        sys.stdout.flush()
        os._exit(1)


PATCH = Patch(
    id=ID,
    fixes="a save of one rank's shards, which the other ranks do not follow, stops the job by its next step",
    symptom="The file from torch.save on rank 0 holds DTensors, flat or empty tensors, or a fraction of the weights",
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.unit_made(start_tally),
        *events.each_model(SaveCheck),
        recording(),
        Wrap("torch.serialization", "save", torch_save, demand=HAS_SHARDS),
        Wrap("safetensors.torch", "save_file", save_file, demand=HAS_SHARDS, optional=True),
        Wrap(C10D, "init_process_group", init_process_group, demand=HAS_SHARDS),
        Wrap(C10D, "destroy_process_group", destroy_process_group, demand=HAS_SHARDS),
    ),
    collective="none; a rank notes in the store that it has saved shards, and that it has ended",
)
