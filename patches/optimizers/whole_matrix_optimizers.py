"""FSDP1 gives an optimizer flat slices, so Adafactor runs unfactored, Muon refuses them and LAMB takes a slice's norm.

Under FSDP2, Adafactor mixes plain state with DTensors, and `norm().item()` is one rank's part. Here the libraries'
classes, and one that sets `needs_whole_parameters = True`, step on one gathered parameter at a time. Any other class is
stopped if its first step shows that need. Delete this when FSDP1 is gone and DTensors compute as plain tensors do.
"""

import inspect
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import kinds, pairing
from fsdp_compat.features.optimizers.step_hooks import take_over_step
from fsdp_compat.features.optimizers.table import live_optimizers, record_of
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.param_groups import whole_shape
from fsdp_compat.fsdp.sharded_model import Handler, live_models
from fsdp_compat.fsdp.targets import FSDP1_OPTIM
from fsdp_compat.fsdp.tensors import is_shard


def paired(optimizer: Optimizer) -> None:
    if kinds.needs_whole_parameters(optimizer) or kinds.is_bitsandbytes(optimizer):  # its settings come last
        from fsdp_compat.features.optimizers.whole_step import plan

        take_over_step(PATCH.id, optimizer, kinds.updating_class(optimizer), plan)
    elif kinds.declared(optimizer) is None and kinds.has_own_step(optimizer) and not record_of(optimizer).is_watched:
        record_of(optimizer).awaits_watch = True
        for model in live_models():
            if watches := model.handlers.get(Watches):
                watches.events = set(watches.own_events())
                model.list_listeners()


class Watches(Handler):
    """A watch begins with the next pass. A wrapper that copied a new optimizer's attributes would copy its `step`."""

    def forward_begun(self, *_: Any) -> None:
        self.stand_down()
        for optimizer in live_optimizers():
            if (record := record_of(optimizer)).awaits_watch:
                from fsdp_compat.features.optimizers.first_step import Watch

                record.awaits_watch = False
                marks.on_undo(PATCH.id, Watch(optimizer, when_declared=paired), Watch.cancel)


def make_muon(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    """Its last act is to refuse what is no matrix."""
    try:
        original(optimizer, *args, **kwargs)
    except ValueError as error:
        others = [p for p in held_by(optimizer) if p.ndim != 2] if "only supports 2D" in str(error) else []
        weights = pairing.weights_of(optimizer) if any(map(is_shard, others)) else {}
        if not weights or not all(p in weights and all(len(w.shape) == 2 for w in weights[p]) for p in others):
            raise
        note(PATCH.id, "Muon takes FSDP1's slices of matrices")


def optim_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch can gather only flat state that all parameters have, so the rest is added afterwards."""
    from fsdp_compat.features.optimizers.whole_step import as_whole, stepped_whole
    from fsdp_compat.fsdp.weights.index import Layout

    call = inspect.signature(original).bind(*args, **kwargs)
    optimizer, saved = call.arguments["optim"], call.arguments["optim_state_dict"]
    optimizer = getattr(optimizer, "optimizer", optimizer)
    shards = kinds.needs_whole_parameters(optimizer) and stepped_whole(optimizer, Layout(call.arguments["model"]))
    if not shards:
        return original(*args, **kwargs)
    states = [optimizer.state.get(parameter, {}) for parameter in held_by(optimizer)]
    common = set.intersection(*map(set, filter(None, states))) if any(states) else set()
    apart = [
        sorted(name for name, value in state.items() if p in shards and getattr(value, "ndim", 0) > (name in common))
        for p, state in zip(held_by(optimizer), states, strict=True)
    ]
    rest = {
        key: {name: value for name, value in saved["state"][key].items() if name not in names}
        for key, names in zip(keys_in(saved), apart, strict=True)
        if names
    }
    call.arguments["optim_state_dict"] = saved | {"state": saved["state"] | rest}
    result = original(*call.args, **call.kwargs)
    keys = keys_in(result)  # none on a rank that does not save
    for position, (parameter, state) in enumerate(zip(held_by(optimizer), states, strict=True)):
        wholes = {name: as_whole(shards[parameter], state[name]) for name in apart[position]}
        if keys and wholes:
            result["state"].setdefault(keys[position], {}).update(
                {name: v.to("cpu", copy=True) for name, v in wholes.items()}
            )
    return result


def keys_in(saved: dict[str, Any]) -> list[Any]:
    return [key for group in saved.get("param_groups", ()) for key in group["params"]]


def shard_orig_param_state(original: Original, info: Any, fqn: str, state: Any, /) -> Any:
    import torch

    shape = whole_shape(info.handle, info.param_indices[fqn])
    whole = {k: v[None] for k, v in state.items() if type(v) is torch.Tensor and v.dim() and shape not in ((), v.shape)}
    if not whole or not any(map(kinds.needs_whole_parameters, live_optimizers())):
        return original(info, fqn, state)
    return original(info, fqn, {name: value for name, value in state.items() if name not in whole}) | whole


PATCH = Patch(
    id="whole-matrix-optimizers",
    fixes="Adafactor, Muon, LAMB and their like give one process's update",
    symptom=(
        "Adafactor or LAMB trains differently under FSDP1\n"
        "ValueError: Muon only supports 2D parameters whereas we found a parameter with size: ..."
    ),
    needs=("parameter-groups",),
    after=("early-optimizer", "scalar-parameters-fsdp1", "unused-parameters-fsdp1"),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/KellerJordan/Muon/issues/45",
    collective=(
        "for such an optimizer, a gather of each parameter, gradient and sharded state in each step, and under "
        "FSDP1 a meeting in the store; for an undeclared class of your own, a few small all-reduces in its first "
        "step or two"
    ),
    targets=(
        *pairing.when_paired(paired),
        *events.each_model(Watches),
        Wrap("torch.optim._muon", "Muon.__init__", make_muon, when={"torch": Range("2.9")}),
        Wrap(FSDP1_OPTIM, "_optim_state_dict", optim_state_dict, arguments=("model", "optim", "optim_state_dict")),
        Wrap(FSDP1_OPTIM, "_shard_orig_param_state", shard_orig_param_state),
    ),
)
