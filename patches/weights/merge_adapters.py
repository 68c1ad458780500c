"""peft merges an adapter from what the layer holds: flat slices under FSDP1, and under FSDP2 shards of packed bytes.

Here each layer is gathered in turn, merged whole and written back. Delete this patch when peft gathers FSDP's weights
for a merge, as it does DeepSpeed's.
"""

import contextlib
import functools
import sys
import weakref
from typing import Any

from fsdp_compat.engine import this_process
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.marks import on_undo
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.generate.left_gathered import free_copies, shards_behind_copies
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules, units_around
from fsdp_compat.fsdp.quantized import is_packed
from fsdp_compat.fsdp.states import UnitState, fsdp_version, is_in_use, state_of
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

_covered: "weakref.WeakSet[Any]" = weakref.WeakSet()


def unit_made(unit: Any) -> None:
    """Each kind of adapter has its own methods, so the classes are wrapped as they turn up."""
    base = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None)
    if base is None:
        return
    for kind in {type(layer) for layer in own_modules(unit) if isinstance(layer, base)}:
        for name in ("merge", "unmerge"):
            home = next(parent for parent in kind.__mro__ if name in vars(parent))
            if vars(home)[name] not in _covered:
                setattr(home, name, covered(vars(home)[name], name))
                on_undo(PATCH.id, home, functools.partial(uncover, name))


def uncover(name: str, kind: type) -> None:
    method = vars(kind)[name]
    if method in _covered:  # otherwise another library has wrapped it since
        setattr(kind, name, method.__wrapped__)


def covered(method: Any, name: str) -> Any:
    @functools.wraps(method)
    def wrapper(layer: Module, *args: Any, **kwargs: Any) -> Any:
        around = list(map(state_of, units_around(layer)))
        is_idle = name == "unmerge" and not layer.merged
        if is_idle or not around or any(map(is_in_use, around)) or not this_process.registry.is_on(PATCH.id):
            return method(layer, *args, **kwargs)
        with to_merge(layer, around[-1], name) as whole:
            return method(whole, *args, **kwargs)

    _covered.add(wrapper)
    return wrapper


def to_merge(layer: Module, root: UnitState, name: str) -> contextlib.AbstractContextManager[Any]:
    from fsdp_compat.features.training.gradient_norms import is_out_of_reach
    from fsdp_compat.features.weights.editing import edited_whole
    from fsdp_compat.fsdp.weights.index import Layout

    layout = Layout(layer)
    has_packed = any(is_packed(*weight.holders[0]) for weight in layout.weights)
    if not has_packed and is_gathered_by_user(layer, root):
        return contextlib.nullcontext(layer)
    if layout.needs_gather:
        wait_for_all_ranks(f"An adapter's {name}", "Call it on every rank.", layout.group, often_alone=True)
        free_copies(root)
    # DTensors can merge by themselves, unless they are offloaded where no back end reaches them.
    cannot_merge = layout.needs_gather and any(w.slot or is_out_of_reach(w.tensor) for w in layout.weights)
    if not cannot_merge and not has_packed:
        return contextlib.nullcontext(layer)
    note(PATCH.id, "adapters are merged into whole weights, one layer at a time")
    return edited_whole(layout)


def is_gathered_by_user(layer: Module, root: UnitState) -> bool:
    left = shards_behind_copies()
    return fsdp_version(root) == 2 and not any(is_dtensor(p) or id(p) in left for p in layer.parameters())


def enable_adapters(original: Original, layer: Module, enabled: bool) -> Any:
    """peft would unmerge in the next forward pass, and so only the gathered copy."""
    if not enabled and layer.merged and units_around(layer):
        layer.unmerge()
    return original(layer, enabled)


PATCH = Patch(
    id="merge-adapters",
    fixes="merge_adapter, unmerge_adapter and merge_and_unload work on a sharded model, quantized or not",
    symptom="In merge_and_unload: inconsistent tensor size, or 'DTensor' object has no attribute 'quant_state'",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"peft": Range(), "torch": Range()},
    upstream="https://github.com/huggingface/trl/issues/5975",
    collective="for each layer in a merge, a meeting in the store and one gather for each tensor",
    targets=(
        *events.unit_made(unit_made),
        Wrap("peft.tuners.tuners_utils", "BaseTunerLayer.enable_adapters", enable_adapters),
    ),
)
