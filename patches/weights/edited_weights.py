"""A module that edits its own weights in `forward` edits FSDP's gathered copy, and the edit goes when the copy does.

Clamping, masking, `nn.Embedding(max_norm=...)`, a codebook's moving average and initialisation in the first pass are
all lost in this way. Under FSDP2 so is an edit of `parameters()` after a pass, since those are copies too, and
a weight whose `.data` is assigned stops following its shard for good. With this patch each rank's shard takes its part
of the edited copy. An edit that may be meant to pass is left alone: one that has a backup on the weight, a `.data` that
is assigned under FSDP1, and several writes in lower precision. Delete this patch when FSDP writes edits back.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.weights.forward_edits import ID, ForwardEdits
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import state_of
from fsdp_compat.fsdp.targets import FSDP2, HAS_FSDP2


def unshard(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    """What the user gathers is theirs to try things on, and to throw away with `reshard`."""
    handle = original(module, *args, **kwargs)
    if edits := ForwardEdits.of(state_of(module)):
        edits.hand_over(state_of(module))
    return handle


PATCH = Patch(
    id=ID,
    fixes="a weight that is edited in forward, or while FSDP2 has left it gathered, keeps the edit",
    symptom="A weight that forward clamps, masks, renormalises or initialises keeps its old values under FSDP",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(*events.each_model(ForwardEdits), Wrap(FSDP2, "FSDPModule.unshard", unshard, when=HAS_FSDP2)),
)
