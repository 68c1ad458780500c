"""diffusers' average of the weights, and its saves."""

import copy
import weakref
from typing import Any

from fsdp_compat.engine.library_types import Module, Tensor
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.owners import outermost_units
from fsdp_compat.fsdp.tensors import is_dtensor, is_shard
from fsdp_compat.fsdp.units import is_sharded, plain_name
from fsdp_compat.ranks.agreement import failing_together
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

MODULE = "diffusers.training_utils"
_weights: "weakref.WeakKeyDictionary[Any, tuple[list[int], list[Any]]]" = weakref.WeakKeyDictionary()


def listed(parameters: Any) -> list[Any]:
    return list(parameters.parameters() if hasattr(parameters, "named_modules") else parameters)


def weights_behind(average: Any, parameters: list[Tensor]) -> list[Any]:
    """Return each shard's weight, and None for the others. The last answer serves a call with whole parameters."""
    asked, known = _weights.get(average, ([], []))
    if any(map(is_shard, parameters)) and asked != list(map(id, parameters)):
        from fsdp_compat.fsdp.weights.index import Layout

        found: dict[Any, list[Any]] = {}
        for weight in (weight for unit in outermost_units() for weight in Layout(unit).weights):
            found.setdefault(weight.tensor, []).append(weight)
        known = [found[p][0] if is_shard(p) and len(found.get(p, ())) == 1 else None for p in parameters]
        _weights[average] = list(map(id, parameters)), known
    return known


def are_shards(parameters: list[Tensor], weights: list[Any]) -> bool:
    """Are they shards just now? Inside `summon_full_params` the same objects are whole."""
    if not any(map(is_shard, parameters)):
        return False
    from fsdp_compat.fsdp.weights.flat_parameters import is_summoned

    return not all(weight.slot and is_summoned(weight.slot.unit) for weight in weights if weight)


def is_whole(average: Any, weights: list[Any]) -> bool:
    """Is the average whole? Under FSDP1 one rank may hold all of a vector, so vectors alone cannot tell."""
    pairs = [(kept, weight) for kept, weight in zip(average.shadow_params, weights, strict=False) if weight]
    can_tell = any(not weight.slot or len(weight.shape) != 1 for _, weight in pairs)
    return can_tell and all(not is_dtensor(kept) and tuple(kept.shape) == weight.shape for kept, weight in pairs)


def step(original: Original, average: Any, parameters: Any) -> None:
    weights = weights_behind(average, parameters := listed(parameters))
    is_split = any(weight and (not weight.slot or weight.slot.is_flattened) for weight in weights)
    if not are_shards(parameters, weights) or not is_split or not is_whole(average, weights):
        return original(average, parameters)
    note(EMA.id, "a whole average takes one gathered weight at a time")
    for kept, parameter, weight in zip(average.shadow_params, parameters, weights, strict=True):
        whole = weight.part().gather().to(kept.device).requires_grad_(weight.trainable) if weight else parameter
        part = copy.copy(average)
        part.shadow_params, part.foreach = [kept], False
        original(part, [whole])
    average.optimization_step, average.cur_decay_value = part.optimization_step, part.cur_decay_value


def copy_to(original: Original, average: Any, parameters: Any) -> None:
    weights = weights_behind(average, parameters := listed(parameters))
    to_shards = are_shards(parameters, weights)
    is_flat = any(weight and p.dim() != len(weight.shape) for p, weight in zip(parameters, weights, strict=False))
    to_copies_of_shards = is_flat and not to_shards
    if not any(weights) or to_copies_of_shards or is_whole(average, weights) != to_shards:
        return original(average, parameters)
    note(EMA.id, "copy_to cuts or gathers what it copies")
    if not to_shards:
        wait_for_all_ranks("EMAModel's copy_to or save_pretrained", "Call it on every rank.", often_alone=True)
    for kept, parameter, weight in zip(average.shadow_params, parameters, weights, strict=True):
        if weight and to_shards:
            parameter.detach().copy_(weight.cut(kept))
        else:
            parameter.detach().copy_(weight.state(kept).gather() if weight else kept)


EMA = Patch(
    id="diffusers-ema",
    fixes="diffusers' EMAModel follows a sharded model, whether it was made before or after the sharding",
    symptom="In EMAModel.step: aten.sub.Tensor got mixed torch.Tensor and DTensor, or sizes that do not match",
    needs=("stale-after-eval", "diffusers-saving"),
    cause="""
        diffusers' `EMAModel` copies the parameters as it first sees them, whole or sharded, and meets the other kind.
        Here a whole average takes one gathered weight at a time, and `copy_to` cuts or gathers what it copies. Delete
        this patch when `EMAModel` does that.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"diffusers": Range()},
    collective="only for an average that is whole: one gather for each weight, in each step",
    targets=(Wrap(MODULE, "EMAModel.step", step), Wrap(MODULE, "EMAModel.copy_to", copy_to)),
)


def save(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model):
        return original(model, *args, **kwargs)
    from fsdp_compat.features.checkpoints.pretrained import keyword_arguments, write_unsharded

    note(SAVING.id, "a diffusers model is gathered, and written as one process would")
    options = keyword_arguments(original, model, args, kwargs)
    call, is_main = original.__name__, options.get("is_main_process", True)
    adapter_only = call == "save_lora_adapter" and bool(getattr(model, "peft_config", None))
    return write_unsharded(model, call, lambda unsharded: original(unsharded, **options), is_main, adapter_only)


def write_lora_layers(
    original: Original, state_dict: Any, save_directory: Any, is_main_process: bool, *args: Any, **kwargs: Any
) -> Any:
    if not any(map(is_dtensor, state_dict.values())):
        return original(state_dict, save_directory, is_main_process, *args, **kwargs)
    from fsdp_compat.features.checkpoints.gather import choose_writer, gather_state_dict

    writes = choose_writer("save_lora_weights", "Call it on every rank; only one writes.", is_main_process)
    whole = gather_state_dict({plain_name(key): value for key, value in state_dict.items()}, writes)
    with failing_together(f"saving the LoRA to {save_directory} failed"):
        return original(whole, save_directory, True, *args, **kwargs) if writes else None


SAVING = Patch(
    id="diffusers-saving",
    fixes="diffusers' save_pretrained and LoRA saving write whole weights",
    symptom="A saved UNet has flat or empty tensors, or saving crashes with 'invalid python storage'",
    needs=("peft-save-pretrained",),
    cause="""
        diffusers writes `state_dict()` as it is, on every rank: FSDP1's slices as if they were weights, or DTensors.
        Here a model and its LoRA are gathered and written once. Delete this patch when diffusers gathers FSDP's
        weights.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"diffusers": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/3089",
    collective="one gather for each tensor, and an exchange of errors, in each save",
    targets=(
        Wrap("diffusers.models.modeling_utils", "ModelMixin.save_pretrained", save),
        Wrap("diffusers.loaders.peft", "PeftAdapterMixin.save_lora_adapter", save, optional=True),
        Wrap("diffusers.loaders.lora_base", "LoraBaseMixin.write_lora_layers", write_lora_layers),
    ),
)
