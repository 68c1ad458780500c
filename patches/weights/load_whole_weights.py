"""`load_state_dict` copies whole tensors into FSDP2's DTensors, or into the flat slices of an unwrapped FSDP1 model.

peft's loader is misled by FSDP1's wrappers and loads nothing. Here the ranks meet, and each takes its part of the whole
tensors. Delete this patch when torch and peft do that.
"""

import copy
from collections.abc import Mapping
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.states import is_in_use, state_of
from fsdp_compat.fsdp.tensors import is_dtensor, replicates_implicitly
from fsdp_compat.fsdp.units import is_fsdp1, is_sharded, plain_name, uncompiled, units
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

CHANGE = "each rank loads its part of the whole tensors"
_SAMPLES = 256  # of each tensor


def layout_to_load(model: Module) -> Any:
    """Return None where the load must run as it is: inside a pass or `gathered`, or before any shard has data."""
    from fsdp_compat.fsdp.weights.index import Layout

    states = [*states_around(model), *map(state_of, units(model))]
    if not states or any(map(is_in_use, states)):
        return None
    layout = Layout(model)
    is_loadable = layout.needs_gather and not any(weight.tensor.is_meta for weight in layout.weights)
    return layout if is_loadable and layout.has_whole_shapes else None


def wait_for_peers(layout: Any) -> None:
    """A rank that loaded alone would leave a mixture of old and new weights."""
    wait_for_all_ranks("A load of whole tensors", "Load them on every rank.", layout.group, often_alone=True)


def refuse_differences(layout: Any, tensors: list[Any]) -> None:
    """Parts of different tensors would make a mixture too. Samples show that without reading a whole mapped file."""
    from fsdp_compat.features.loading.checksums import checksum

    samples = [tensor.flatten()[:: tensor.numel() // _SAMPLES + 1] for tensor in tensors]
    if len(set(from_every_rank(checksum(samples), layout.group))) > 1:
        raise FsdpCompatError(
            "The ranks were given different whole tensors to load, and each would keep only its own part of them. "
            "Nothing has been loaded. Load the same values on every rank, or broadcast rank 0's first."
        )


def load_state_dict(original: Original, self: Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    model = self  # a caller may pass it under torch's name
    is_ours = isinstance(state_dict, Mapping) and is_sharded(model) and not is_fsdp1(uncompiled(model))
    if not is_ours or (layout := layout_to_load(model)) is None:  # FSDP1's own hooks serve the wrapper
        return original(model, state_dict, *args, **kwargs)
    import torch

    from fsdp_compat.features.weights.editing import loading_into
    from fsdp_compat.fsdp.user_hooks import edits_what_is_loaded

    weights = {name: weight for weight in layout.weights for name in weight.names}
    given = {key: weights[plain_name(key)] for key in state_dict if plain_name(key) in weights}
    plain = {key for key in given if torch.is_tensor(state_dict[key]) and not is_dtensor(state_dict[key])}
    whole = {key: weight for key, weight in given.items() if key in plain and state_dict[key].shape == weight.shape}
    if not layout.fsdp1_units:
        to_cut = [key for key, weight in whole.items() if is_dtensor(weight.tensor)]
        if to_cut and not edits_what_is_loaded(model):  # the user's hook may cut them
            if not replicates_implicitly():  # there torch lets each rank load in its own time
                wait_for_peers(layout)
                refuse_differences(layout, [state_dict[key] for key in sorted(to_cut)])
            note(PATCH.id, CHANGE)
            state_dict = copy.copy(state_dict)  # with its metadata
            state_dict.update({key: whole[key].cut(state_dict[key].detach()) for key in to_cut})
        return original(model, state_dict, *args, **kwargs)
    served = units(model)
    misfits = [w for w in whole.values() if w.slot and w.slot.unit not in served and w.tensor.shape != w.shape]
    if not misfits or len(whole) < len(given):
        return original(model, state_dict, *args, **kwargs)
    wait_for_peers(layout)
    strict = args[0] if args else kwargs.get("strict", True)
    (note if strict else announce)(PATCH.id, CHANGE)  # otherwise torch passes over what lies in a flat parameter
    with loading_into(layout) as unsharded:
        return unsharded.load_state_dict({plain_name(key): value for key, value in state_dict.items()}, strict)


def set_peft_state(original: Original, model: Module, peft_model_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    layout = layout_to_load(model) if is_sharded(model) else None
    values = peft_model_state_dict.values()
    has_shards = any(hasattr(value, "local_shards") or hasattr(value, "placements") for value in values)
    # With no wrapper in its way peft loads flat slices, and torch checks their sizes.
    is_flat = layout is not None and not units(model) and all(getattr(value, "ndim", 0) == 1 for value in values)
    if layout is None or not layout.fsdp1_units or has_shards or is_flat:
        return original(model, peft_model_state_dict, *args, **kwargs)
    from fsdp_compat.features.weights.editing import loading_into

    wait_for_peers(layout)
    announce(PATCH.id, "set_peft_model_state_dict loads the adapter into the shards")
    with loading_into(layout) as unsharded:
        return original(unsharded, {plain_name(k): v for k, v in peft_model_state_dict.items()}, *args, **kwargs)


PATCH = Patch(
    id="load-whole-weights",
    fixes="load_state_dict and set_peft_model_state_dict take whole tensors, and the next pass uses them",
    symptom="In load_state_dict: aten.copy_.default got mixed torch.Tensor and DTensor; or a load that has no effect",
    needs=("stale-after-eval", "stale-after-step"),
    kind=Kind.RESCUE,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/136336",
    collective="the ranks meet in the store before they take their parts, and under FSDP2 compare a checksum",
    targets=(
        Wrap("torch.nn.modules.module", "Module.load_state_dict", load_state_dict),
        Wrap("peft.utils.save_and_load", "set_peft_model_state_dict", set_peft_state, when={"peft": Range()}),
    ),
)
