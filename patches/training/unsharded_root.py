"""A script that shards a transformers model's blocks and not the model leaves its embeddings to nobody.

Nothing averages their gradients, so each rank trains its own. That is how a script keeps a head or experts apart, so
only the input embeddings count, and only if no unit has been told to ignore them. The job is stopped when they began
equal and have come apart, which an all-reduce of its own prevents. Delete this patch when FSDP demands a root.
"""

import contextlib
import weakref
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Optimizer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.loading.checksums import checksum
from fsdp_compat.features.optimizers.step_hooks import TIDYING, StepWatch
from fsdp_compat.features.training.comparing import Passes
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.ranks.votes import largest

_unchecked: "weakref.WeakKeyDictionary[Module, None]" = weakref.WeakKeyDictionary()  # a block knows no parent


def post_init(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    _unchecked[model] = None
    return original(model, *args, **kwargs)


class OutsideEmbeddings(Handler):
    """Each block is a root of its own, and the first to run watches for all."""

    def __init__(self, model: ShardedModel, parent: Module, table: Module, peers: Peers) -> None:
        super().__init__(model)
        self.name = next(name for name, module in parent.named_modules() if module is table)
        self.table, self.peers = weakref.ref(table), peers
        self.passes, self.at_start = Passes(), 0

    @classmethod
    def start(cls, model: ShardedModel) -> Handler | None:
        parents = [one for one in list(_unchecked) if not units_around(one) and model.module in one.modules()]
        for parent in parents:
            del _unchecked[parent]
        if not parents or (table := embeddings_outside(parents[-1])) is None:
            return None
        peers = peers_of(model.root)
        return cls(model, parents[-1], table, peers) if peers and peers.size > 1 and peers.can_talk() else None

    def after_backward(self) -> None:
        if not self.passes.is_compared(self):
            return
        own, differ = self.compare()
        if self.passes.count == 1:
            self.at_start = own
        if differ and self.passes.count > 1:
            _steps.add(PATCH.id, self)  # an adversarial pass may have moved them for a while
        elif differ or own != self.at_start:
            self.stand_down()

    def compare(self) -> tuple[int, bool]:
        """Return this rank's checksum, and whether the ranks' differ."""
        table = self.table()
        own = checksum([] if table is None else [table.weight])
        highest, lowest = map(abs, largest(self.peers, [own, -own]))
        return own, highest != lowest

    def close(self) -> None:
        _steps.remove(self)


def before_step(optimizer: Optimizer, *_: Any) -> None:
    for watch in _steps.owners():
        if (table := watch.table()) is None or table.weight not in set(held_by(optimizer)):
            continue
        _steps.finish(watch)
        if watch.compare()[1]:
            note(PATCH.id, "embeddings that lie in no unit have come apart")
            raise FsdpCompatError(
                f"{watch.name}.weight lies in no FSDP unit, so nothing averages its gradient, and the ranks' copies "
                "have come apart. Shard the whole model too, after its blocks. If each rank is to train its own "
                "embeddings, give them to that wrap as ignored_params or ignored_modules, or set "
                f"FSDP_COMPAT_DISABLE={PATCH.id}."
            )


_steps = StepWatch[OutsideEmbeddings](before_step)


def embeddings_outside(parent: Any) -> Module | None:
    from torch import nn

    with contextlib.suppress(NotImplementedError, AttributeError):  # a model need not have any
        table = parent.get_input_embeddings()
        is_outside = isinstance(table, nn.Embedding) and table in parent.modules() and not units_around(table)
        if is_outside and table.weight.requires_grad and not is_shard(table.weight):
            return table
    return None


PATCH = Patch(
    id="unsharded-root",
    fixes="a job that shards only a transformers model's blocks is stopped when its ranks' embeddings come apart",
    symptom="With only the blocks sharded, the embeddings and the head differ from rank to rank",
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range(), "transformers": Range()},
    collective="only with such embeddings: a small all-reduce in a few backward passes, up to the first update",
    targets=(
        Wrap("transformers.modeling_utils", "PreTrainedModel.post_init", post_init),
        *events.each_model(OutsideEmbeddings),
        *TIDYING,
    ),
)
