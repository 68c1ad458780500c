"""Gathers weights on demand around `generate`, whichever class defines it."""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from fsdp_compat.engine import running
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.overriding import ordinary_tensors, overriding
from fsdp_compat.fsdp.owners import units_around
from fsdp_compat.fsdp.states import device_of, runs_on_copy, stage_of, state_of
from fsdp_compat.fsdp.units import inner, is_fsdp2, is_sharded, is_unit

MAY_STAY = "_fsdp_compat_may_stay_gathered"  # on a unit, for the whole of a call


def on_ranks_and_sharded(model: Any) -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized()) and is_sharded(model)


def open_gathering_of(model: Any) -> Any:
    """The gathering that this model runs in, if any."""
    from fsdp_compat.features.gathering.on_demand import gathering_of

    unit = next(iter(units_around(model) or filter(is_unit, model.modules())), None)
    return gathering_of(unit) if unit is not None and runs_on_copy(state_of(unit)) else None


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    config = options.get("generation_config") or getattr(model, "generation_config", None)
    return options.get(name, getattr(config, name, None))


def _may_run_apart(model: Any, options: dict[str, Any]) -> bool:
    """An explicit `synced_gpus` wins, except in the searches whose results a finished rank's extra steps change."""
    synced = options.get("synced_gpus")
    searches = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha")
    if synced and any(_setting(model, options, name) not in (None, 0) for name in searches):
        warn_once(
            "synced_gpus=True corrupts assisted and contrastive search; finished ranks serve their shards instead"
        )
        return True
    return synced is None


@contextlib.contextmanager
def generating(model: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Gather the weights for a call of `generate` with these options. Yields the dtype that its inputs should have."""
    import torch

    from fsdp_compat.features.gathering import keeping
    from fsdp_compat.features.gathering.on_demand import Gathering, gathering_of, units_of

    models = [found for found in (model, options.get("assistant_model")) if isinstance(found, torch.nn.Module)]
    found_units, apart = units_of(*models), _may_run_apart(model, options)
    gathering = Gathering(found_units, apart)
    gathering.wait_for_peers(
        "generate", "Call it on every rank, or inside fsdp_compat.gathered(model), which all enter."
    )
    with contextlib.ExitStack() as stack:
        if not running.registry.is_on(keeping.ID) or not all(MAY_STAY in vars(c.state) for c in gathering.copies):
            stack.enter_context(keeping.advising(gathering))
        elif keeping.keep_what_fits(gathering):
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
            first = next((module for module in found.modules() if list(module.parameters(recurse=False))), None)
            for unit in units_around(first)[:1] if first is not None else ():
                if next(found.parameters()).is_cpu and device_of(state_of(unit)).type != "cpu":
                    stack.enter_context(gathering_of(unit).using(unit))
        if hasattr(type(model), "get_compiled_call") and _setting(model, options, "compile_config") is None:
            # With a static cache transformers would record CUDA graphs, which need weights that never move.
            stack.enter_context(overriding(model, {"get_compiled_call": lambda *_, **__: model.__call__}))
        around = units_around(model)
        yield gathering_of(around[0]).copy_of(around[0]).input_dtype if around else None


def generate_gathering(generate: Callable[..., Any], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    import torch

    with generating(model, kwargs) as dtype:

        def cast(value: Any) -> Any:  # as the root's forward would: an encoder is called around it
            return value.to(dtype) if dtype and torch.is_tensor(value) and value.is_floating_point() else value

        return generate(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


class OwnGenerate:
    """Stands in, on one sharded instance, for a `generate` that is not transformers' common one."""

    def __init__(self, model: Any, patch_id: str, replaced: Callable[..., Any] | None) -> None:
        self.model, self.patch_id, self.replaced = model, patch_id, replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or inspect.getattr_static(type(self.model), "generate").__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not running.registry.is_on(self.patch_id) or not self._needs_gathering():
            return self.__wrapped__(*args, **kwargs)
        return generate_gathering(self.__wrapped__, self.model, args, kwargs)

    @functools.cached_property
    def _uses_weights(self) -> bool:
        """A method of that name may only make masks or noise, and one rank may call it alone."""
        return _may_reach_weights(self.model, self.__wrapped__)

    def _needs_gathering(self) -> bool:
        import torch

        if not on_ranks_and_sharded(self.model) or not self._uses_weights:
            return False
        if not torch.is_grad_enabled() or _is_from_library(_definer(type(self.model)) or object):
            return True
        # A copy would stop the user from training through their own method, so stay out where that can work.
        around = units_around(self.model)
        if any(map(_is_in_forward, around)):
            return False
        return not any(map(is_fsdp2, around)) or any(map(_is_from_library, type(self.model).__mro__))


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("transformers", "peft")


def _may_reach_weights(model: Any, method: Any) -> bool:
    """False only if the method's source takes nothing from `self` but numbers, text, buffers and the device."""
    from fsdp_compat.features.wrapping.syntax import plain_function

    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(plain_function(method) or method))).body
        owner = function.args.args[0].arg  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, ValueError, AttributeError, IndexError):  # no source, or no plain method
        return True
    plain = {name for name, value in vars(model).items() if isinstance(value, int | float | str)}
    plain |= {*model._buffers, "device", "dtype", "config"}
    nodes = list(ast.walk(function))
    harmless = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in plain}
    return any(isinstance(node, ast.Name) and node.id in (owner, "super") and node not in harmless for node in nodes)


def _is_in_forward(unit: Any) -> bool:
    return stage_of(state_of(unit)) in ("FORWARD", "FORWARD_BACKWARD", "PRE_BACKWARD")


def cover_own_generate(module: Any, patch_id: str) -> None:
    """Many models, and peft, run layers in a `generate` of their own before or between calls of the common one."""
    replaced = vars(module).get("generate")
    if isinstance(replaced, OwnGenerate) or inner(module) is not module:
        return
    if callable(replaced) or _defines_generate(type(module)):
        vars(module)["generate"] = OwnGenerate(module, patch_id, replaced)


def _definer(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if "generate" in vars(base)), None)


def _defines_generate(kind: type) -> bool:
    owner = _definer(kind)
    return bool(owner and owner.__name__ != "GenerationMixin" and inspect.isfunction(vars(owner)["generate"]))
