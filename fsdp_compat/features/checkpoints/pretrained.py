"""Runs a library's `save_pretrained` on the unsharded copy of a sharded model."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.features.checkpoints.adapters import is_peft, weights_to_save
from fsdp_compat.features.checkpoints.gather import choose_writer, gather_state_dict, unsharded_model
from fsdp_compat.features.checkpoints.room import retrying
from fsdp_compat.features.checkpoints.staging import staged_alone
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import FLAT_PARAMETER, plain_name
from fsdp_compat.fsdp.user_hooks import home_of
from fsdp_compat.fsdp.weights.index import Layout, Weight, is_split
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import failing_together

WAY_OUT = (
    "Call save_pretrained or trainer.save_model on every rank, or call accelerator.get_state_dict(model) on every "
    "rank and pass rank 0's result as state_dict=."
)
State = dict[str, Any]


def keyword_arguments(original: Callable[..., Any], model: Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a method call, all by name."""
    bound = inspect.signature(original).bind(model, *args, **kwargs)
    named = dict(list(bound.arguments.items())[1:])
    return {**named.pop("kwargs", {}), **named}


def write_unsharded(
    model: Module, call: str, write: Callable[[Any], Any], is_main: bool = True, adapter_only: bool = False
) -> Any:
    """Run a library's saving code on an unsharded copy, on one rank. Unless the weights are whole, all must call it."""
    layout = Layout(model)
    if layout.is_extended:
        return write(model)
    weights = weights_to_save(layout, "auto") if adapter_only else layout.weights
    writes = _writes(layout, weights, call, "Call it on every rank; only one writes.", is_main)
    with unsharded_model(layout, call, writes, weights) as unsharded:
        return write(unsharded) if writes else None


def save_pretrained(
    original: Callable[..., Any], layout: Layout, options: dict[str, Any], weights: list[Weight]
) -> Any:
    """Save the given state dict, or else these weights. If there is anything to gather, every rank must call it."""
    if options.get("state_dict") is None:
        save = functools.partial(_save_weights, original, layout, options, weights)
    else:
        save = functools.partial(_save_state_dict, original, layout, options)
    return retrying(save, options["save_directory"], layout.group)


def _save_weights(original: Callable[..., Any], layout: Layout, options: dict[str, Any], weights: list[Weight]) -> Any:
    folder, is_main = options["save_directory"], bool(options.get("is_main_process", True))
    has_own_rule = hasattr(type(layout.model), "should_save_on_this_rank")  # a peft model only forwards the name
    if has_own_rule and not any(map(is_split, weights)) and not layout.is_summoned:
        is_main = layout.model.should_save_on_this_rank(is_main)
    writes = _writes(layout, weights, "save_pretrained", WAY_OUT, is_main)
    with unsharded_model(layout, "save_pretrained", writes, weights, folder, options.get("max_shard_size")) as model:
        os.makedirs(folder, exist_ok=True)  # on every rank, as on stock
        return _write(original, model, state_to_save(layout, model), options) if writes else None


def _save_state_dict(original: Callable[..., Any], layout: Layout, options: dict[str, Any]) -> Any:
    given, is_main = options["state_dict"], bool(options.get("is_main_process", True))
    with contextlib.ExitStack() as stack:
        if any(map(is_dtensor, given.values())):
            writes = choose_writer("save_pretrained", WAY_OUT, is_main, layout.group)
            given = gather_state_dict(given, writes)
            stack.enter_context(failing_together("save_pretrained failed", layout.group))
        else:
            writes = is_main and (bool(given) or layout.is_leader)  # gathering leaves the other ranks an empty dict
        state = _checked(layout, given)
        os.makedirs(options["save_directory"], exist_ok=True)
        if not writes:
            return None
        values = {w: state[name] for w in layout.weights for name in w.names if torch.is_tensor(state.get(name))}
        if not is_peft(layout.model):  # the config records the model's dtype, and not that of the given tensors
            values = {weight: value for weight, value in values.items() if value.dtype == weight.dtype}
        model = UnshardedCopy(layout, values).model
        return _write(original, model, _without_undeclared_ties(layout, model, state), options)


def _writes(layout: Layout, weights: list[Weight], call: str, way_out: str, is_main: bool) -> bool:
    if any(map(is_split, weights)):
        return choose_writer(call, way_out, is_main, layout.group)
    return is_main and not any(weight.part().local.is_meta for weight in weights)  # as after a rank0_only summon


def _checked(layout: Layout, given: Mapping[str, Any]) -> State:
    """Return the user's state dict under plain names and with its ties, and refuse one that holds shards."""
    state = {plain_name(key): value for key, value in given.items()}
    shards = [key for key, value in state.items() if key.endswith(FLAT_PARAMETER) or hasattr(value, "local_shards")]
    _refuse(shards)
    for weight in layout.weights:
        names = [name for name in weight.names if torch.is_tensor(state.get(name))]
        if weight.slot:
            shards += [name for name in names if state[name].dim() == 1 and _is_short(state[name], weight)]
        for name in names[1:]:
            first = state[names[0]]
            if state[name].dtype == first.dtype and not first.is_meta and torch.equal(state[name], first):
                state[name] = first
    _refuse(shards)
    return state


def _refuse(shards: list[str]) -> None:
    if shards:
        raise FsdpCompatError(
            f"The state_dict given to save_pretrained holds one rank's shards ({', '.join(shards[:3])}), "
            f"so nothing was written. Leave it out. {WAY_OUT}"
        )


def _is_short(vector: Any, weight: Weight) -> bool:
    """A vector may also have been cut on purpose, as for a smaller vocabulary, or hold a packed matrix."""
    if weight.dtype.is_floating_point and not vector.is_floating_point():
        return False
    return len(weight.shape) != 1 or weight.part().local.numel() == len(vector) < weight.shape[0]


def _write(original: Callable[..., Any], model: Module, state: State, options: dict[str, Any]) -> Any:
    options = options | {"state_dict": state}
    has_own_writer = not home_of(options.get("save_function", torch.save)).startswith(("torch.", "accelerate."))
    # To push, the folder names the repository.
    if has_own_writer or options.get("push_to_hub") or has_own_saver(*_configs(model)):
        return original(model, **options)
    with staged_alone(Path(options["save_directory"])) as folder:
        return original(model, **options | {"save_directory": str(folder)})


def has_own_saver(*saved: Any) -> bool:
    """Does the user's code take part in saving these? It must then get the folder that was asked for."""
    parts = [part for one in saved for part in (one, *_configs(one))]
    savers = filter(None, (getattr(part, "save_pretrained", None) for part in parts))
    return any(home_of(saver).partition(".")[0] not in ("transformers", "peft") for saver in savers)


def _configs(model: Module) -> list[Any]:
    found = [getattr(model, name, None) for name in ("config", "generation_config")]
    return [*found, *getattr(model, "peft_config", {}).values()]


def state_to_save(layout: Layout, model: Module) -> State:
    """Return the unsharded model's state dict, and let this rank write it."""
    vars(model)["should_save_on_this_rank"] = bool  # transformers 5 would let only global rank 0
    return _without_undeclared_ties(layout, model, model.state_dict())


def _without_undeclared_ties(layout: Layout, model: Module, state: State) -> State:
    """Writers refuse a tie that the model does not declare, so its tensor is copied."""
    from transformers.modeling_utils import _get_tied_weight_keys

    ties = [weight.names for weight in layout.weights if len(weight.names) > 1 and not is_peft(model)]
    patterns = _get_tied_weight_keys(model) if ties and hasattr(model, "_tied_weights_keys") else []
    for names in ties:
        undeclared = [name for name in names if name in state and not any(re.search(p, name) for p in patterns)]
        for name in undeclared[1:] + [name for name in names if name in state and _is_untied_head(model, name)]:
            state[name] = state[name].clone()
    return state


def _is_untied_head(model: Module, name: str) -> bool:
    """An export may untie the head in the config. The loader then needs it in the file."""
    is_untied = getattr(getattr(model, "config", None), "tie_word_embeddings", True) is False
    head = model.get_output_embeddings() if is_untied and hasattr(model, "get_output_embeddings") else None
    return head is not None and head is model.get_submodule(name.rpartition(".")[0])
