"""peft's `target_parameters` parametrizes a weight for the length of each forward pass.

torch parametrizes only a registered parameter or buffer, and a running FSDP1 unit holds its weights as plain
attributes. Here the weight is a buffer meanwhile. Delete this patch when peft no longer parametrizes in `forward`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import is_managed


def activate_lora(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    active = original(wrapper, *args, **kwargs)
    return as_buffer(layer, name, active) if name in vars(layer) and is_managed(layer) else active


@contextlib.contextmanager
def as_buffer(layer: Module, name: str, active: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    note(PATCH.id, "a weight in target_parameters is registered while its adapter runs")
    view, parameters = vars(layer).pop(name), dict(layer._parameters)
    layer._parameters.pop(name, None)
    # torch writes to the tensor in place, which autograd would count against every view of the flat parameter.
    layer._buffers[name] = view.clone() if view.requires_grad else view.data
    try:
        with active:
            yield
    finally:
        layer._buffers.pop(name, None)
        layer._parameters.clear()
        layer._parameters.update(parameters)
        vars(layer)[name] = view


PATCH = Patch(
    id="peft-target-parameters",
    fixes="LoRA with target_parameters trains under FSDP1",
    symptom=(
        "AssertionError: Module already has an attribute named 'weight'\n"
        "ValueError: Module ... does not have a parameter, a buffer, or a parametrized element with name ..."
    ),
    needs=("safe-fsdp1-units",),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"peft": Range("0.17")},
    targets=(Wrap("peft.tuners.lora.layer", "ParamWrapper._activate_lora", activate_lora),),
)
