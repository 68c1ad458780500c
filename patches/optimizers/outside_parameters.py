"""An optimizer may hold parameters that are not the model's, such as a loss's classifier or a learnt temperature.

Under FSDP2 accelerate finds no shard for them and stops, and nothing averages their gradients. Here they stay whole and
are averaged at the end of each backward pass, the model's or their own. Delete this patch when accelerate does that.
"""

from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import extra_parameters
from fsdp_compat.features.training.averaging import Averaging, average_with, averaged_with
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.process_groups import fsdp1_peers, fsdp2_peers
from fsdp_compat.fsdp.states import UnitState, fsdp_version, param_groups, state_of
from fsdp_compat.fsdp.tensor_table import SWAPS
from fsdp_compat.fsdp.tensors import is_shard
from fsdp_compat.fsdp.units import is_sharded, units

Taken = list[list[tuple[int, Any]]]  # for each group, some of its parameters with their positions


def prepare(original: Original, accelerator: Accelerator, *objects: Any, **kwargs: Any) -> Any:
    optimizers = [each for each in objects if hasattr(each, "param_groups")]
    if accelerator.distributed_type != "FSDP" or not optimizers:
        return original(accelerator, *objects, **kwargs)
    models = [each for each in objects if hasattr(each, "named_modules")]
    taken, states = [], {}
    if getattr(accelerator, "is_fsdp2", False):
        taken = beside_models([group for one in optimizers for group in one.param_groups], models)
    if any(taken):
        states = hide(optimizers, taken, stand_in=next(iter(models[0].parameters())))
    result = original(accelerator, *objects, **kwargs)
    put_back(optimizers, taken, states)
    shared = [parameter for one in optimizers for parameter in held_by(one) if extra_parameters.is_shared(parameter)]
    if shared and (sharded := list(filter(is_sharded, accelerator._models))):
        share_among_ranks(shared, list(map(state_of, units(sharded[-1]))))
    return result


def hide(optimizers: list[Any], taken: Taken, stand_in: Any) -> dict[Any, Any]:
    """Put a parameter for which accelerate finds a shard in their places, and return their state."""
    extra_parameters.share([parameter for pairs in taken for _, parameter in pairs])
    groups = [group for one in optimizers for group in one.param_groups]
    for group, pairs in zip(groups, taken, strict=True):
        for position, _ in pairs:
            group["params"][position] = stand_in
    return {p: one.state.pop(p) for one in optimizers for p in list(one.state) if extra_parameters.is_shared(p)}


def put_back(optimizers: list[Any], taken: Taken, states: dict[Any, Any]) -> None:
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for (optimizer, group), pairs in zip(groups, taken, strict=False):
        for position, parameter in pairs:
            group["params"][position] = parameter
            if parameter in states:
                optimizer.state[parameter] = states[parameter]
            group.update({kernel: False for kernel in ("foreach", "fused") if kernel in group})  # they take one kind


def beside_models(groups: list[Any], models: list[Module]) -> Taken:
    """Find the parameters that are not the models'. Holding on to the models' would keep them whole in the wrap."""
    own = {parameter for model in models for parameter in model.parameters()}
    held = {p for group in groups for p in group["params"]}
    # Otherwise these may be what the model held before a layer was replaced, and accelerate's error is right.
    trains_model = bool(own) and all(p in held for p in own if p.requires_grad)
    return [
        [(at, p) for at, p in enumerate(g["params"]) if trains_model and p not in own and not is_shard(p)]
        for g in groups
    ]


def share_among_ranks(parameters: list[Tensor], states: list[UnitState]) -> None:
    if earlier := averaged_with(states[0]).get(PATCH.id):
        parameters = list(dict.fromkeys([*earlier.parameters(), *parameters]))
    groups = (group for state in states for group in param_groups(state))
    peers = fsdp1_peers(states[0]) if fsdp_version(states[0]) == 1 else fsdp2_peers(next(groups))
    if peers:
        from torch import nn

        from fsdp_compat.features.training.unsharded_parameters import Averaged

        announce(PATCH.id, "parameters that the optimizer holds beside the model's get the gradient of all ranks")
        holder = nn.ParameterList(parameters)
        slots = [(holder, name) for name, _ in holder.named_parameters()]
        average_with(states[0], PATCH.id, Averaged(slots, list(peers.groups), peers.device))


PATCH = Patch(
    id="outside-parameters",
    fixes="under FSDP2, accelerate takes an optimizer that holds parameters beside the model's, and they train as one",
    symptom="A parameter in the optimizer couldn't be switched to its sharded version",
    needs=("checkpoint-optimizer", "resume-optimizer"),
    after=("early-optimizer", "ignored-trainable"),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"accelerate": Range()},
    collective="only with such parameters: one all-reduce of their gradients in each reducing backward",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare),
        SWAPS,
        *events.each_model(Averaging),
    ),
)
