"""Runs a library's `save_pretrained` on the unsharded copy of a sharded model."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.features.checkpoints.adapters import is_peft
from fsdp_compat.features.checkpoints.gather import gather_weights, whole_on_cpu
from fsdp_compat.features.checkpoints.room import retrying
from fsdp_compat.features.checkpoints.staging import staged_alone
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import FLAT_PARAMETER, plain_name
from fsdp_compat.fsdp.user_hooks import home_of
from fsdp_compat.fsdp.weights.index import Layout, Weight, is_split, outside_autograd
from fsdp_compat.fsdp.weights.parts import part_of
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import failing_together, from_every_rank
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

WAY_OUT = (
    "Call save_pretrained or trainer.save_model on every rank, or call accelerator.get_state_dict(model) on every "
    "rank and pass rank 0's result as state_dict=."
)
State = dict[str, Any]


def keyword_arguments(original: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a method call, all by name."""
    bound = inspect.signature(original).bind(model, *args, **kwargs)
    named = dict(list(bound.arguments.items())[1:])
    return {**named.pop("kwargs", {}), **named}


def save_unsharded(
    original: Callable[..., Any], layout: Layout, options: dict[str, Any], needed: list[Weight] | None = None
) -> Any:
    """Gathers if there is anything to gather, and then every rank must call it. `needed` limits what is gathered."""
    return retrying(lambda: _save(original, layout, options, needed), options["save_directory"], layout.group)


def _save(original: Callable[..., Any], layout: Layout, options: dict[str, Any], needed: list[Weight] | None) -> Any:
    given, is_main = options.get("state_dict"), bool(options.get("is_main_process", True))
    weights = layout.weights if needed is None else needed
    if given is not None and not any(map(is_dtensor, given.values())):
        state = _checked(layout, given)
        os.makedirs(options["save_directory"], exist_ok=True)  # on every rank, as on stock
        # An empty dict is what gathering leaves on the other ranks.
        writes = is_main and (bool(state) or layout.is_leader)
        return _write(original, layout, options, _values(layout, state), state) if writes else None
    if given is None and not any(map(is_split, weights)):
        if not layout.is_summoned and hasattr(layout.model, "should_save_on_this_rank"):
            is_main = layout.model.should_save_on_this_rank(is_main)
        has_data = not any(weight.part().local.is_meta for weight in weights)
        return _write(original, layout, options, gather_weights(weights, True)) if is_main and has_data else None

    wait_for_all_ranks("save_pretrained", WAY_OUT, layout.group, often_alone=True)
    # is_main_process is true by default, so it picks the writers only if the ranks differ in it.
    writes = layout.is_leader if all(from_every_rank(is_main, layout.group)) else is_main
    gathered: State | None = None
    if given is None:
        values = gather_weights(weights, writes, options["save_directory"], options.get("max_shard_size"), layout.group)
    else:
        with outside_autograd():
            gathered = {k: whole_on_cpu(part_of(v), writes) if torch.is_tensor(v) else v for k, v in given.items()}
    with failing_together("save_pretrained failed", layout.group):
        os.makedirs(options["save_directory"], exist_ok=True)
        if writes and gathered is not None:
            gathered = _checked(layout, gathered)
            values = _values(layout, gathered)
        result = _write(original, layout, options, values, gathered) if writes else None
    return result


def _checked(layout: Layout, given: Mapping[str, Any]) -> State:
    """The user's state dict under plain names and with its ties. Refuses shards."""
    state = {plain_name(key): value for key, value in given.items()}
    shards = [key for key, value in state.items() if key.endswith(FLAT_PARAMETER) or hasattr(value, "local_shards")]
    for weight in layout.weights if not shards else ():
        names = [name for name in weight.names if torch.is_tensor(state.get(name))]
        if weight.slot:
            shards += [name for name in names if state[name].dim() == 1 and _is_short(state[name], weight)]
        for name in names[1:]:
            first = state[names[0]]
            if state[name].dtype == first.dtype and not first.is_meta and torch.equal(state[name], first):
                state[name] = first
    if shards:
        raise FsdpCompatError(
            f"The state_dict given to save_pretrained holds one rank's shards ({', '.join(shards[:3])}), "
            f"so nothing was written. Leave it out. {WAY_OUT}"
        )
    return state


def _is_short(vector: Any, weight: Weight) -> bool:
    """A vector may also have been cut on purpose, as for a smaller vocabulary."""
    return len(weight.shape) != 1 or weight.part().local.numel() == len(vector) < weight.shape[0]


def _values(layout: Layout, state: State) -> dict[Weight, Any]:
    return {w: state[name] for w in layout.weights for name in w.names if torch.is_tensor(state.get(name))}


def _write(
    original: Callable[..., Any],
    layout: Layout,
    options: dict[str, Any],
    values: dict[Weight, Any],
    state: State | None = None,
) -> Any:
    model, state = ready_to_save(layout, values, state)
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


def _configs(model: Any) -> list[Any]:
    found = [getattr(model, name, None) for name in ("config", "generation_config")]
    return [*found, *getattr(model, "peft_config", {}).values()]


def ready_to_save(layout: Layout, values: dict[Weight, Any], state: State | None = None) -> tuple[Any, State]:
    """The unsharded copy and its state dict. A tie that the model does not declare is copied: writers refuse it."""
    from transformers.modeling_utils import _get_tied_weight_keys

    model = UnshardedCopy(layout, values).model
    if state is None:
        state = model.state_dict()
        # This rank was chosen to write, and transformers 5 would let only global rank 0.
        vars(model)["should_save_on_this_rank"] = bool
    ties = [weight.names for weight in layout.weights if len(weight.names) > 1 and not is_peft(model)]
    patterns = _get_tied_weight_keys(model) if ties and hasattr(model, "_tied_weights_keys") else []
    for names in ties:
        undeclared = [name for name in names if name in state and not any(re.search(p, name) for p in patterns)]
        for name in undeclared[1:]:
            state[name] = state[name].clone()
    return model, state


def write_unsharded(model: Any, call: str, write: Callable[[Any], Any], is_main: bool = True) -> Any:
    """Runs a library's saving code on an unsharded copy, on one rank. A collective, unless the weights are whole."""
    layout = Layout(model)
    if layout.is_extended:
        return write(model)
    if not layout.needs_gather:
        has_data = not any(weight.part().local.is_meta for weight in layout.weights)
        return (
            write(UnshardedCopy(layout, gather_weights(layout.weights, True)).model) if is_main and has_data else None
        )
    wait_for_all_ranks(call, "Call it on every rank; only one writes.", layout.group, often_alone=True)
    writes = layout.is_leader if all(from_every_rank(is_main, layout.group)) else is_main
    values = gather_weights(layout.weights, writes)
    with failing_together(f"{call} failed", layout.group):
        return write(UnshardedCopy(layout, values).model) if writes else None
