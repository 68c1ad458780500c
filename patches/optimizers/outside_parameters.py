"""An optimizer may hold parameters that are not the model's, such as a loss's classifier or a learnt temperature.

Under FSDP2 accelerate finds no shard for them and stops, and nothing averages their gradients. Here they stay whole and
are averaged. Delete this patch when accelerate does that.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import outside
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.peers import peers_of
from fsdp_compat.fsdp.states import UnitState, reduces_gradients, state_of
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.fsdp.units import is_sharded, units

HELD, AVERAGED = "_fsdp_compat_outside", "_fsdp_compat_outside_averaged"


def prepare(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    optimizers = [each for each in objects if hasattr(each, "param_groups")]
    if accelerator.distributed_type != "FSDP" or not optimizers:
        return original(accelerator, *objects, **kwargs)
    models = [each for each in objects if hasattr(each, "named_modules")]
    own = {parameter for model in models for parameter in model.parameters()}
    groups = [group for one in optimizers for group in one.param_groups] if getattr(accelerator, "is_fsdp2", 0) else []
    taken = [
        [(at, p) for at, p in enumerate(g["params"]) if models and p not in own and not is_shard(p)] for g in groups
    ]
    if any(taken):
        outside.share([parameter for pairs in taken for _, parameter in pairs])
        stand_in = next(iter(models[0].parameters()))  # accelerate finds a shard for this one
        for group, pairs in zip(groups, taken, strict=True):
            for position, _ in pairs:
                group["params"][position] = stand_in
    states = {p: one.state.pop(p) for one in optimizers for p in list(one.state) if any(taken) and outside.is_shared(p)}
    result = original(accelerator, *objects, **kwargs)
    for (one, group), pairs in zip([(o, g) for o in optimizers for g in o.param_groups], taken, strict=False):
        for position, parameter in pairs:
            group["params"][position] = parameter
            one.state.update({parameter: states[parameter]} if parameter in states else {})
            group.update({kernel: False for kernel in ("foreach", "fused") if kernel in group})  # they take one kind
    if shared := [parameter for one in optimizers for parameter in held_by(one) if outside.is_shared(parameter)]:
        for model in list(filter(is_sharded, accelerator._models))[-1:]:
            vars(state_of(units(model)[0]))[HELD] = shared
    return result


def forward_begun(root: UnitState, *_: Any) -> None:
    import torch

    if HELD in vars(root) and torch.is_grad_enabled() and (peers := peers_of(root)):
        from fsdp_compat.features.replicated import Replicated

        holder = torch.nn.ParameterList(vars(root).pop(HELD))
        slots = [(holder, name) for name, _ in holder.named_parameters()]
        announce(PATCH.id, "parameters that the optimizer holds beside the model's get the gradient of all ranks")
        vars(root)[AVERAGED] = replicated = Replicated(slots, list(peers.groups), peers.device)
        replicated.broadcast()


def after_backward(root: UnitState) -> None:
    if AVERAGED in vars(root) and any(reduces_gradients(root)):
        vars(root)[AVERAGED].average_gradients()


PATCH = Patch(
    id="outside-parameters",
    fixes="under FSDP2, accelerate takes an optimizer that holds parameters beside the model's, and they train as one",
    symptom="A parameter in the optimizer couldn't be switched to its sharded version",
    signatures=(r"A parameter in the optimizer couldn't be switched to its sharded version",),
    needs=("checkpoint-optimizer", "resume-optimizer"),
    after=("early-optimizer", "ignored-trainable"),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"accelerate": Range()},
    collective="only with such parameters: one all-reduce of their gradients in each reducing backward",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare),
        *events.forward_begun(forward_begun),
        *events.after_backward(after_backward),
    ),
)
