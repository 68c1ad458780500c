"""FSDP1 frees a frozen unit when the gradients of its inputs are complete.

The gradient of an input that many units share, such as an encoder's output, is complete only after the last of them, so
all stay gathered until then. The patch hands each frozen unit views of such inputs, whose gradients depend on that unit
alone. Delete it when FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.training.frozen_units import HAS_FROZEN_UNITS, Freezing
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import has_shards, is_frozen
from fsdp_compat.fsdp.passes.unfinished import backward_hook_of
from fsdp_compat.fsdp.targets import FSDP1_RUNTIME
from fsdp_compat.fsdp.tensor_table import TensorTable

_received = TensorTable()  # the activations that some unit has been given


def pre_forward(
    original: Original, state: Any, handle: Any, unshard_fn: Any, module: Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    from fsdp_compat.fsdp.user_hooks import watches_pass

    if handle and is_frozen(handle) and will_wait_for_inputs(handle) and not watches_pass(module):
        views: dict[int, Any] = {}
        viewed = own_view(args, views), {name: own_view(value, views) for name, value in kwargs.items()}
        if views:
            note(PATCH.id, "each frozen unit is freed after its own backward pass")
        remember(args, kwargs)
        args, kwargs = viewed
    elif handle:
        remember(args, kwargs)
    return original(state, handle, unshard_fn, module, args, kwargs)


def remember(args: Any, kwargs: dict[str, Any]) -> None:
    import torch

    for value in (*args, *kwargs.values()):
        for item in value if type(value) is tuple else (value,):
            # T5's position bias can be a leaf. A parameter is left out, since a view of it is no parameter.
            if isinstance(item, torch.Tensor) and item.requires_grad and not isinstance(item, torch.nn.Parameter):
                _received.setdefault(item, True)


def will_wait_for_inputs(handle: Any) -> bool:
    import torch

    # A unit that runs several times waits for the inputs of its first run, whose backward pass is the last.
    first_run = backward_hook_of(handle) is None
    return first_run and has_shards(handle) and torch.is_grad_enabled()


def own_view(value: Any, views: dict[int, Any]) -> Any:
    """Lists and dicts stay as they are, since the unit may fill them for its caller."""
    import torch

    if type(value) is tuple:
        return tuple(own_view(item, views) for item in value)
    if not _received.get(value):  # the first unit to get it is the last in the backward pass, and may edit it in place
        return value
    if value.layout is not torch.strided or value.is_nested or vars(value):  # a view would lose its attributes
        return value
    if id(value) not in views:  # attention modules test `query is key`
        views[id(value)] = value.view_as(value)
    return views[id(value)]


PATCH = Patch(
    id="frozen-unit-memory",
    fixes="FSDP1 frees a frozen unit after its own backward pass, even if it shares an input with others",
    symptom="LoRA on T5, Whisper or another encoder-decoder runs out of memory in backward under FSDP1",
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"torch": Range()},
    targets=(Wrap(FSDP1_RUNTIME, "_pre_forward", pre_forward, demand=HAS_FROZEN_UNITS), *events.each_model(Freezing)),
)
