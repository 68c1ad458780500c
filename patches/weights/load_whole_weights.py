"""`load_state_dict` copies whole tensors into FSDP2's DTensors, or into the flat slices of an unwrapped FSDP1 model.

peft's loader is misled by FSDP1's wrappers and loads nothing, and a copy that a pass left gathered outlives any load.
Here the load runs on an unsharded copy without data, and each rank takes its part. Delete this patch when they do that.
"""

from collections.abc import Mapping
from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.left_gathered import free_copies
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.states import is_in_use, state_of
from fsdp_compat.fsdp.units import is_fsdp1, is_sharded, plain_name, uncompiled, units


def layout_to_load(model: Any) -> Any:
    """None where the load must run as it is: inside a pass or `gathered`, or before any shard has data."""
    from fsdp_compat.fsdp.layout import Layout

    states = [*states_around(model), *map(state_of, units(model))]
    if not states or any(map(is_in_use, states)):
        return None
    for state in states:
        free_copies(state)
    layout = Layout(model)
    is_loadable = layout.needs_gather and not any(weight.tensor.is_meta for weight in layout.weights)
    return layout if is_loadable and not layout.is_extended else None


def load_state_dict(original: Original, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    layout = layout_to_load(model) if isinstance(state_dict, Mapping) and is_sharded(model) else None
    if layout is None or is_fsdp1(uncompiled(model)):  # FSDP1's own hooks serve the wrapper
        return original(model, state_dict, *args, **kwargs)
    from fsdp_compat.features.editing import as_shards, loading_into

    if not layout.fsdp1_units:
        return original(model, as_shards(layout, state_dict), *args, **kwargs)
    shapes = {name: weight.shape for weight in layout.weights for name in weight.names}
    given = {plain_name(key): value for key, value in state_dict.items()}
    is_whole = all(
        type(v) in (torch.Tensor, torch.nn.Parameter) and v.shape == shapes[k] for k, v in given.items() if k in shapes
    )
    if not is_whole or all(unit in units(model) for unit in layout.fsdp1_units):
        return original(model, state_dict, *args, **kwargs)
    note(PATCH.id, "each rank loads its part of the whole tensors")
    with loading_into(layout) as unsharded:
        return unsharded.load_state_dict(given, *args[:1], **{k: v for k, v in kwargs.items() if k != "assign"})


def set_peft_state(original: Original, model: Any, peft_model_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    layout = layout_to_load(model) if is_sharded(model) else None
    values = peft_model_state_dict.values()
    if (
        layout is None
        or not layout.fsdp1_units
        or any(hasattr(v, "local_shards") or hasattr(v, "placements") for v in values)
    ):
        return original(model, peft_model_state_dict, *args, **kwargs)
    from fsdp_compat.features.editing import loading_into

    announce(PATCH.id, "set_peft_model_state_dict loads the adapter into the shards")
    with loading_into(layout) as unsharded:
        return original(unsharded, {plain_name(k): v for k, v in peft_model_state_dict.items()}, *args, **kwargs)


PATCH = Patch(
    id="load-whole-weights",
    fixes="load_state_dict and set_peft_model_state_dict take whole or local tensors, and the next pass uses them",
    symptom="In load_state_dict: aten.copy_.default got mixed torch.Tensor and DTensor; or a load that has no effect",
    signatures=(r"aten\.copy_\.default:? got mixed",),
    needs=("stale-after-eval", "stale-after-step"),
    kind=Kind.RESCUE,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap("torch.nn.modules.module", "Module.load_state_dict", load_state_dict),
        Wrap("peft.utils.save_and_load", "set_peft_model_state_dict", set_peft_state, when={"peft": Range()}),
    ),
)
