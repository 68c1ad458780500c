"""With RAM-efficient loading, `from_pretrained` reads weights on each machine's first rank only, for FSDP to send on.

A teacher or reference model that is run without being sharded has none on the other ranks. Here those ranks map the
same files, which takes no memory. A weight of another dtype is converted at the model's first call, if it is still
blank. Delete this patch when those transformers releases are no longer supported.
"""

import contextvars
import sys
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules

LIBRARY, HOME = "transformers.modeling_utils", "fsdp_compat.features.blank_weights"
_paths: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("paths", default=None)


def from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    library = sys.modules[LIBRARY]
    if not library.is_fsdp_enabled():
        return original(cls, *args, **kwargs)
    paths: list[str] = []
    token = _paths.set(paths)
    try:
        result = original(cls, *args, **kwargs)
    finally:
        _paths.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    if paths and not getattr(model, "is_quantized", False):
        note(PATCH.id, "with RAM-efficient loading, the other ranks map the weights, in case they are used unsharded")
        if not library.is_local_dist_rank_0():
            from fsdp_compat.features.blank_weights import fill

            fill(model, list(dict.fromkeys(paths)))
    return result


def read_file(original: Original, checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    if (paths := _paths.get()) is not None:
        paths.append(str(checkpoint_file))
    return original(checkpoint_file, *args, **kwargs)


def find_files(original: Original, *args: Any, **kwargs: Any) -> Any:
    found = original(*args, **kwargs)
    if (paths := _paths.get()) is not None:
        paths.extend(map(str, found[0] or ()))
    return found


def unit_made(unit: Any) -> None:
    if HOME in sys.modules:
        sys.modules[HOME].leave_blank(own_modules(unit))


PATCH = Patch(
    id="unsharded-second-model",
    fixes="with RAM-efficient loading, a model that is run without being sharded has its weights on every rank",
    symptom="A teacher's outputs, or DPO's precomputed reference log-probabilities, are NaN or noise beyond rank 0",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(fixed="5.23.0")},
    targets=(
        Wrap(LIBRARY, "PreTrainedModel.from_pretrained", from_pretrained),
        Wrap(LIBRARY, "load_state_dict", read_file, when={"transformers": Range(fixed="4.51.0")}, only_here=True),
        Wrap(LIBRARY, "_get_resolved_checkpoint_files", find_files, optional=True),
        *events.unit_made(unit_made),
    ),
)
