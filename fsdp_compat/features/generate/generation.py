"""Gathers weights on demand around a call of `generate`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fsdp_compat.engine import this_process
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.overriding import ordinary_tensors, overriding
from fsdp_compat.engine.versions import Range, matches
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.param_groups import holds_whole_weights
from fsdp_compat.fsdp.states import device_of, runs_on_copy, state_of
from fsdp_compat.fsdp.units import is_fsdp1, is_managed, is_sharded, is_unit

MAY_STAY = "_fsdp_compat_may_stay_gathered"  # on a unit, for the whole of a call


def on_ranks_and_sharded(model: Module) -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized()) and is_sharded(model)


def open_gathering_of(model: Module) -> Any:
    """The gathering that this model runs in, if any."""
    from fsdp_compat.features.generate.on_demand import gathering_of

    unit = next(iter(units_around(model) or filter(is_unit, model.modules())), None)
    return gathering_of(unit) if unit is not None and runs_on_copy(state_of(unit)) else None


def _setting(model: Module, options: dict[str, Any], name: str) -> Any:
    config = options.get("generation_config") or getattr(model, "generation_config", None)
    return options.get(name, getattr(config, name, None))


def _may_run_apart(model: Module, options: dict[str, Any]) -> bool:
    """An explicit `synced_gpus` wins, except in the searches whose results a finished rank's extra steps change."""
    from fsdp_compat.fsdp.user_hooks import takes_part_in_passes

    synced = options.get("synced_gpus")
    searches = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha")
    if synced and any(_setting(model, options, name) not in (None, 0) for name in searches):
        warn_once(
            "synced_gpus=True corrupts assisted and contrastive search; finished ranks serve their shards instead"
        )
        return True
    # The user's code may hold collectives, and transformers keeps the ranks in step for it.
    return synced is None and not (
        is_managed(model) and takes_part_in_passes(model) and matches(transformers=Range("4.46"))
    )


@contextlib.contextmanager
def generating(model: Module, options: dict[str, Any]) -> Iterator[Any]:
    """Gather the weights for a call of `generate` with these options. Yields the dtype that its inputs should have."""
    import torch

    from fsdp_compat.features.generate import memory_budget
    from fsdp_compat.features.generate.on_demand import Gathering, gathering_of, units_of

    models = [found for found in (model, options.get("assistant_model")) if isinstance(found, torch.nn.Module)]
    found_units, apart = units_of(*models), _may_run_apart(model, options)
    # Stock computes with whole weights in their own precision, unless a call goes through a wrapper.
    is_whole = len(found_units) == 1 and is_fsdp1(found_units[0]) and holds_whole_weights(found_units[0])
    gathering = Gathering(found_units, apart, mixed_precision=not is_whole)
    gathering.wait_for_peers(
        "generate", "Call it on every rank, or inside fsdp_compat.gathered(model), which all enter."
    )
    with contextlib.ExitStack() as stack:
        may_stay = this_process.registry.is_on(memory_budget.ID) and all(
            MAY_STAY in vars(c.state) for c in gathering.copies
        )
        if may_stay and memory_budget.keep_what_fits(gathering):
            gathering = Gathering(found_units, apart, keeps_all=True)
        stack.enter_context(gathering.open())
        if gathering.keeps_all:
            with ordinary_tensors():
                for copy in gathering.copies:
                    copy.reserve()  # the shards then go straight to their places
            gathering.gather_all()
        for found in models:
            # generate calls other methods than forward, on the model and on its base model.
            base = getattr(found, "base_model", None)
            around = units_around(found)
            below = units_around(base)[:1] if isinstance(base, torch.nn.Module) else []
            for unit in [*reversed(around), *below]:
                stack.enter_context(gathering_of(unit).using(unit))
            # With CPU offload, `model.device` would send the inputs to the host while the first weight is sharded.
            if (unit := _offloaded_first_unit(found)) is not None:
                stack.enter_context(gathering_of(unit).using(unit))
        if hasattr(type(model), "get_compiled_call") and _setting(model, options, "compile_config") is None:
            # With a static cache transformers would record CUDA graphs, which need weights that never move.
            stack.enter_context(overriding(model, {"get_compiled_call": lambda *_, **__: model.__call__}))
        around = units_around(model)
        copies = [gathering_of(unit).copy_of(unit) for unit in around]
        yield copies[0].input_dtype if copies else None


def _offloaded_first_unit(model: Module) -> Any:
    """Find the unit that holds the model's first weight, if that lies on the host and the unit computes elsewhere."""
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    if first is None or not (around := units_around(first)) or not next(model.parameters()).is_cpu:
        return None
    return around[0] if device_of(state_of(around[0])).type != "cpu" else None


def generate_gathering(generate: Callable[..., Any], model: Module, args: Any, kwargs: dict[str, Any]) -> Any:
    import torch

    with generating(model, kwargs) as dtype:

        def cast(value: Any) -> Any:  # as the root's forward would: an encoder is called around it
            return value.to(dtype) if dtype and torch.is_tensor(value) and value.is_floating_point() else value

        return generate(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
