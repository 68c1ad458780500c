"""torch's `set_optimizer_state_dict` drops the saved state of a weight that is frozen at the time.

When the weight thaws, its moments restart, which `Optimizer.load_state_dict` would not let happen. Here such a weight
of a sharded model counts as trainable during the load. Delete this patch when torch loads all the state it is given.
"""

from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.units import is_sharded
from fsdp_compat.ranks.agreement import from_first_rank


def load_state(original: Original, model: Module, optimizers: Any, state_dict: Any, info: Any) -> None:
    frozen = [(optimizer, p) for optimizer in optimizers for p in held_by(optimizer) if not p.requires_grad]
    if not frozen or not info.handle_optim or not is_sharded(model):
        return original(model, optimizers, state_dict, info)
    cuts_whole_state = info.full_state_dict and not info.fsdp_modules
    outlines = [outline(saved_for(info.fqn_param_mapping.get(p, ()), state_dict), p) for _, p in frozen]
    if cuts_whole_state and info.broadcast_from_rank0:
        outlines = from_first_rank(outlines)
    resting = [(*pair, entries) for pair, entries in zip(frozen, outlines, strict=True) if entries]
    if not resting:
        return original(model, optimizers, state_dict, info)

    from fsdp_compat.fsdp.dcp import init_optimizer_state

    announce(PATCH.id, "a weight that is frozen while the optimizer loads keeps its saved state")
    for optimizer in optimizers:
        init_optimizer_state(optimizer)  # torch does it only for an optimizer without any state
    stateless = [(optimizer, p, entries) for optimizer, p, entries in resting if not optimizer.state.get(p)]
    try:
        for _, parameter, _ in resting:
            parameter.requires_grad_(True)
        for optimizer, parameter, entries in stateless:  # torch loads only the entries that the optimizer has
            optimizer.state[parameter] = blank_state(entries, parameter) if cuts_whole_state else entries
        return original(model, optimizers, state_dict, info)
    except Exception:
        for optimizer, parameter, _ in stateless:
            optimizer.state.pop(parameter, None)
        raise
    finally:
        for _, parameter, _ in resting:
            parameter.requires_grad_(False)


def saved_for(names: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Find the state of the weight that has these names, also in a flattened dict."""
    found = {}
    for name in names:
        if "state" in state_dict:
            found.update(state_dict["state"].get(name, {}))
        else:
            prefix = f"state.{name}."
            found.update({key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)})
    return found


def outline(state: dict[str, Any], parameter: Any) -> dict[str, Any]:
    """Leave out the values that are as large as the weight, and put `...` in their place."""
    shape = parameter.shape
    return {key: ... if shape and getattr(value, "shape", None) == shape else value for key, value in state.items()}


def blank_state(entries: dict[str, Any], parameter: Any) -> dict[str, Any]:
    """Make the tensors into which torch cuts whole state. It demands that they are on one device."""
    import torch

    blank = dict(entries)
    for key, value in entries.items():
        if value is ...:
            blank[key] = torch.zeros_like(parameter)
        elif torch.is_tensor(value) and value.dim():
            blank[key] = value.to(parameter.device)
    return blank


PATCH = Patch(
    id="frozen-optimizer-state",
    fixes="set_optimizer_state_dict restores the state of a weight that is frozen at the time",
    symptom="After a resume, a layer that is unfrozen again trains differently",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/pytorch/issues/192202",
    collective="with broadcast_from_rank0, one more small broadcast in a load whose optimizer holds a frozen weight",
    targets=(Wrap("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict", load_state),),
)
