"""Neither FSDP version can be deep-copied, and torch's `AveragedModel` cannot take shards into a whole copy.

Here a copy of a sharded model has the same units and settings, or is refused. An average that was made earlier gets one
gathered weight at a time. Delete this patch when FSDP supports `copy.deepcopy` and `AveragedModel`.
"""

import copy
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Supply, Wrap
from fsdp_compat.features.generate.left_gathered import free_copies
from fsdp_compat.fsdp.owners import own_modules, states_around, units_around
from fsdp_compat.fsdp.states import is_in_use, state_of
from fsdp_compat.fsdp.targets import FSDP1, FSDP2, HAS_FSDP2
from fsdp_compat.fsdp.units import is_fsdp2, is_sharded, is_unit, plain_name, units
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks


def deepcopy(model: Module, memo: dict[int, Any]) -> Any:
    from fsdp_compat.fsdp.weights.index import Layout
    from fsdp_compat.fsdp.weights.sharded_copy import sharded_copy

    around = [module for unit in units_around(model)[1:] for module in own_modules(unit) if not is_unit(module)]
    if any(id(module) in memo and any(inner is model for inner in module.modules()) for module in around):
        raise FsdpCompatError(
            "Only a whole FSDP unit can be copied, and this module's own weights belong to one around it. "
            "Call copy.deepcopy on the model that FSDP or prepare returned, and take the part from the copy."
        )
    if any(map(is_in_use, states_around(model))) or Layout(model).splits_layers:
        raise FsdpCompatError("A sharded model cannot be copied inside a pass, gathered(), or with tensor parallelism.")
    note(PATCH.id, "a copy of a sharded model is sharded alike")
    return sharded_copy(model, memo)


def update_parameters(original: Original, average: Any, model: Module) -> None:
    if not is_sharded(model):
        return original(average, model)
    if not is_sharded(average) and all(map(is_like, average.parameters(), model.parameters())):
        return original(average, model)
    from fsdp_compat.fsdp.weights.index import Layout

    for unit in (*filter(is_fsdp2, (*units_around(model), *units(model))), *units(average)):
        free_copies(state_of(unit))  # FSDP2 lists them in the shards' place
    if is_sharded(average) or not (layout := Layout(model)).needs_gather:
        return original(average, model)
    wait_for_all_ranks("AveragedModel.update_parameters", "Call it on every rank.", layout.group, often_alone=True)
    note(PATCH.id, "a whole average takes one gathered weight at a time")
    whole = {plain_name(name): parameter for name, parameter in average.module.named_parameters(remove_duplicate=False)}
    ours, theirs = list(average.module.buffers()), list(model.buffers())
    for weight in (weight for weight in layout.weights if not weight.is_buffer):
        original(with_module(average, holding([whole[weight.name]], ours)), holding([weight.part().gather()], theirs))
        ours = theirs = []  # the buffers go with the first
    average.n_averaged += 1


def is_like(averaged: Any, parameter: Tensor) -> bool:
    return type(averaged) is type(parameter) and (averaged.shape, averaged.dtype) == (parameter.shape, parameter.dtype)


def holding(parameters: Any, buffers: Any) -> Any:
    from torch import nn

    module = nn.Module()
    module._parameters.update({str(at): tensor for at, tensor in enumerate(parameters)})
    module._buffers.update({f"buffer{at}": tensor for at, tensor in enumerate(buffers)})
    return module


def with_module(average: Any, module: Module) -> Any:
    part = copy.copy(average)
    vars(part).update(_modules={"module": module}, _buffers={"n_averaged": average.n_averaged.clone()})
    return part


PATCH = Patch(
    id="copy-sharded",
    fixes="copy.deepcopy and AveragedModel work, made before or after the model is sharded",
    symptom="TypeError: cannot pickle 'module' object\nAssertionError: FSDP does not support deepcopy",
    needs=("stale-after-eval", "stale-after-step"),
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/149138",
    collective="only for an average that is whole: in each update, a meeting in the store and a gather for each weight",
    targets=(
        Supply(FSDP1, "FullyShardedDataParallel.__deepcopy__", deepcopy),
        Wrap(
            FSDP2,
            "_unimplemented_deepcopy",
            lambda _, *args: deepcopy(*args),
            when=HAS_FSDP2,
            optional=True,
            only_here=True,
        ),
        Wrap("torch.optim.swa_utils", "AveragedModel.update_parameters", update_parameters),
    ),
)
