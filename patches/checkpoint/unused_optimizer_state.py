"""A parameter that never had a gradient has no optimizer state, and torch's checkpoint loader demands some.

So Lightning, and any script that calls `get_optimizer_state_dict`, cannot resume under FSDP2. Here such a parameter is
saved with the state that it would start from. Delete this patch when torch's loader allows missing state.
"""

from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.tensors import is_dtensor

SHAPE_STATE = ("momentum", "centered", "amsgrad")  # the settings that decide which state there is


def get_state(original: Original, model: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    added = []
    for optimizer, group in [(each, group) for each in optimizers for group in each.param_groups]:
        starts_at_zero = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
        if not starts_at_zero or group.get("dampening"):
            continue
        alike = [other for other in optimizer.param_groups if all(other.get(k) == group.get(k) for k in SHAPE_STATE)]
        example = next(filter(None, (optimizer.state.get(p) for other in alike for p in other["params"])), None)
        for parameter in group["params"] if example else ():
            if is_dtensor(parameter) and parameter.requires_grad and not optimizer.state.get(parameter):
                note(PATCH.id, "a parameter that has had no gradient is saved with the state that it would start from")
                zeros = {key: torch.zeros_like(value if key == "step" else parameter) for key, value in example.items()}  # type: ignore[union-attr]
                optimizer.state[parameter] = zeros
                added.append((optimizer, parameter))
    try:
        return original(model, optimizers, *args, **kwargs)
    finally:
        for optimizer, parameter in added:
            del optimizer.state[parameter]


PATCH = Patch(
    id="unused-optimizer-state",
    fixes="a checkpoint from torch's get_optimizer_state_dict resumes under FSDP2 although a parameter was never used",
    symptom="RuntimeError: Missing optimizer state for parameter '...' in checkpoint",
    signatures=(r"Missing optimizer state for parameter", r"Missing key in checkpoint state_dict: optimizer"),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4")},
    targets=(Wrap("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict", get_state),),
)
