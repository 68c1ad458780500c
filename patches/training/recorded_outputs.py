"""transformers looks up what a model can record by the name of its class, and finds the layers by their paths.

`fully_shard` gives a unit a new class, and FSDP1 and activation checkpointing put wrappers into the paths. Hidden
states, attentions and router logits then come back empty, and the router loss drops out of the loss with no warning.
Delete this patch when transformers keeps the record on the model and matches plain paths.
"""

import dataclasses
import sys
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import UnitState, modules_of
from fsdp_compat.fsdp.units import modules_in, plain_name


def register_models(root: UnitState) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    registry = getattr(modeling, "_CAN_RECORD_REGISTRY", None)
    if modeling is None or not isinstance(registry, dict):
        return
    for model in modules_in(modules_of(root)[0]):
        if isinstance(model, modeling.PreTrainedModel) and model._can_record_outputs:
            # Some releases subclass the registry to take a model, and all key it by this string.
            key = str(type(model))
            known = dict.get(registry, key) or model._can_record_outputs
            complete = {output: with_wrapped_paths(recorders, model) for output, recorders in known.items()}
            if complete != dict.get(registry, key):
                say = announce if getattr(model.config, "output_router_logits", False) else note
                say(PATCH.id, f"{type(model).__name__} returns its router loss and other recorded outputs under FSDP")
                dict.__setitem__(registry, key, complete)


def with_wrapped_paths(recorders: Any, model: Module) -> Any:
    """Add a recorder for each spelling, such as "mlp._fsdp_wrapped_module.gate", of a path that wrappers have split."""
    listed = recorders if isinstance(recorders, list) else [recorders]
    added = []
    for recorder in listed:
        path = getattr(recorder, "layer_name", None) or ""
        for spelling in sorted(spellings(path.strip("."), model)):
            variant = dataclasses.replace(recorder, layer_name=path.replace(path.strip("."), spelling))
            if variant not in listed:
                added.append(variant)
    return listed + added if added else recorders


def spellings(path: str, model: Module) -> set[str]:
    if "." not in path:
        return set()
    first, last = path.partition(".")[0], path.rpartition(".")[2]
    names = (f".{name}" for name, _ in model.named_modules() if name.endswith(last))
    tails = (name[name.rfind(f".{first}.") + 1 :] for name in names)
    return {tail for tail in tails if tail != path and plain_name(tail) == path}


PATCH = Patch(
    id="recorded-outputs",
    fixes="a sharded model still returns its router loss, hidden states and attentions",
    symptom="aux_loss is 0 or None, or hidden_states is None, only under FSDP",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.54")},
    targets=events.first_use(register_models),
)
