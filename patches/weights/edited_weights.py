"""A module that edits its own weights in `forward` edits FSDP's gathered copy, and the edit goes when the copy does.

Clamping, masking, `nn.Embedding(max_norm=...)`, a codebook's moving average and initialisation in the first pass are
all lost in this way. Under FSDP2 so is an edit of `parameters()` after a pass, since those are copies too, and
a weight whose `.data` is assigned stops following its shard for good. With this patch each rank's shard takes its part
of the edited copy. An edit that may be meant to pass is left alone: one whose weight has a backup, a `.data` that
is assigned under FSDP1, several writes in lower precision, and one that the script follows with `reshard()`. So is
`max_norm` where there are replicas. Delete this patch when FSDP writes edits back.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.weights.forward_edits import ID, ForwardEdits
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import state_of
from fsdp_compat.fsdp.targets import FSDP2, HAS_FSDP2
from fsdp_compat.fsdp.units import is_fsdp2, units


def unshard(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    """What the user gathers is theirs to try things on, and to throw away with `reshard`."""
    handle = original(module, *args, **kwargs)
    if edits := ForwardEdits.of(state_of(module)):
        edits.hand_over(state_of(module))
    return handle


def reshard(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    """torch documents that this frees the copy, so a script may count on losing its edits."""
    if edits := ForwardEdits.of(state_of(module)):
        edits.discard(state_of(module))
    return original(module, *args, **kwargs)


def keep_edits(unit: Module) -> None:
    """Call it ahead of a library's `reshard`, which the script has not asked for."""
    if edits := ForwardEdits.of(state_of(unit)):
        edits.keep(state_of(unit))


def convert(original: Original, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    keep_edits(module)
    return original(module, *args, **kwargs)


def train(original: Original, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    for unit in filter(is_fsdp2, units(trainer.model)):
        keep_edits(unit)
    return original(trainer, *args, **kwargs)


PATCH = Patch(
    id=ID,
    fixes="a weight that is edited in forward, or while FSDP2 has left it gathered, keeps the edit",
    symptom="A weight that forward clamps, masks, renormalises or initialises keeps its old values under FSDP",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.each_model(ForwardEdits),
        Wrap(FSDP2, "FSDPModule.unshard", unshard, when=HAS_FSDP2),
        Wrap(FSDP2, "FSDPModule.reshard", reshard, when=HAS_FSDP2),
        Wrap(FSDP2, "FSDPModule._apply", convert, when=HAS_FSDP2),
        Wrap("transformers.trainer", "Trainer.train", train, when={"transformers": Range()}),
    ),
)
