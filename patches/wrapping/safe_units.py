"""Units that keep ties together, and each weight where it is gathered when it is used."""

import contextvars
import functools
import weakref
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import wrap_policies
from fsdp_compat.fsdp.targets import FSDP1_INIT, FSDP2_INIT
from fsdp_compat.fsdp.units import is_fsdp2

# The weights that the unit being built leaves to an outer one, by module and name.
_left: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar("left", default=None)
# By module, the names of weights that an inner unit has materialized, while their neighbours are still meta.
_materialized: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def auto_wrap(
    original: Original,
    root_module: Module,
    policy: Any,
    ignored_modules: Any,
    ignored_params: Any,
    root_kwargs: Any,
    fsdp_fn: Any,
) -> None:
    if not isinstance(fsdp_fn, type):  # the composable API of torch before 2.6
        return original(root_module, policy, ignored_modules, ignored_params, root_kwargs, fsdp_fn)
    from fsdp_compat.features.wrapping.fsdp1 import Picks
    from fsdp_compat.features.wrapping.plan import WrapPlan

    plan = WrapPlan(root_module, wrappers=True, ignored=ignored_params)
    picks = Picks(plan, dict(root_kwargs))
    policy = picks.guard(policy) if wrap_policies.may_count_weights(policy) else policy
    original(root_module, policy, ignored_modules, ignored_params, root_kwargs, picks.recorder())
    for unit in picks.units():
        wrapper = build(fsdp_fn, unit)
        for parent, name in plan.tree.places[unit.module]:
            setattr(parent, name, wrapper)
    plan.report(FSDP1_UNITS.id)


def validate_frozen_params(
    original: Original, root_module: Module, modules_to_wrap: Any, ignored_params: Any, use_orig_params: bool
) -> None:
    """Where torch would refuse a unit of frozen and trainable weights, the rules split it."""
    if use_orig_params and not hasattr(root_module, "peft_config"):
        original(root_module, modules_to_wrap, ignored_params, use_orig_params)


def build(fsdp_class: type, unit: Any) -> Any:
    held = {slot: slot[0]._parameters[slot[1]] for slot in unit.left}
    hidden = dict(held)
    token = _left.set(hidden)
    try:
        return fsdp_class(unit.module, **unit.options)
    finally:
        _left.reset(token)
        for slot, tensor in hidden.items():
            # If it was materialized meanwhile, every holder gets the new tensor.
            for holder, name in [slot] if tensor is held[slot] else unit.left[slot].holders:
                holder._parameters[name] = tensor
            if held[slot].is_meta:
                _materialized.setdefault(slot[0], set()).add(slot[1])


def check_single_device(original: Original, module: Module, ignored_params: Any, *args: Any) -> None:
    early = {holder._parameters.get(name) for holder, names in _materialized.items() for name in names}
    original(module, ignored_params | (early - {None}), *args)


def init_param_handle_from_params(original: Original, state: Any, params: Any, fully_sharded_module: Module) -> Any:
    """By now the unit's weights are materialized and synced. Hide those that it must not flatten."""
    if left := _left.get():
        for holder, name in left:
            left[holder, name], holder._parameters[name] = holder._parameters[name], None
        hidden = set(left.values())
        params = [parameter for parameter in params if parameter not in hidden]
    return original(state, params, fully_sharded_module)


FSDP1_UNITS = Patch(
    id="safe-fsdp1-units",
    fixes="FSDP1's auto wrap keeps ties together, and each weight in a unit that is running when it is used",
    symptom=(
        "RuntimeError: 'weight' must be 2-D\n"
        "RuntimeError: mat2 must be a matrix, got 1-D tensor\n"
        "ValueError: Must flatten tensors with uniform dtype but got ...\n"
        "Tied weights drift apart under a size-based wrap"
    ),
    signatures=("'weight' must be 2-D", "Must flatten tensors with uniform `?requires_grad"),
    after=("hybrid-sync",),
    cause="""
        FSDP1's auto wrap makes a unit of whatever the policy picks, without regard to how the model uses it. It
        splits ties, wraps a shared module twice, shards a child whose weight the parent reads, hides a layer from the
        model's own `isinstance`, and refuses a unit of two dtypes. Here torch's auto wrap runs dry, and its picks go
        through the wrap rules. Delete this patch when torch's auto wrap has such rules.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/570",
    targets=(
        Wrap("torch.distributed.fsdp._wrap_utils", "_auto_wrap", auto_wrap),
        Wrap("torch.distributed.fsdp._wrap_utils", "_validate_frozen_params", validate_frozen_params),
        Wrap(FSDP1_INIT, "_check_single_device_module", check_single_device),
        Wrap(FSDP1_INIT, "_init_param_handle_from_params", init_param_handle_from_params),
    ),
)


_wrap: contextvars.ContextVar[Any] = contextvars.ContextVar("wrap", default=None)


def prepare_model(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping.fsdp2 import Fsdp2Wrap

    wrap = Fsdp2Wrap(model)
    getters = [name for name in ("get_input_embeddings", "get_output_embeddings") if hasattr(model, name)]
    token = _wrap.set(wrap)
    try:
        with overriding(model, {name: functools.partial(embedding_or_none, getattr(model, name)) for name in getters}):
            model = original(accelerator, model, *args, **kwargs)
    finally:
        _wrap.reset(token)
    if wrap.plan:
        wrap.plan.report(FSDP2_UNITS.id)
    return model


def embedding_or_none(getter: Any) -> Any:
    from torch import nn

    try:
        found = getter()
    except (NotImplementedError, AttributeError):
        return None
    if not isinstance(found, nn.Module):
        return None
    # accelerate reads its `weight`. Where that is computed, as for peft's trainable tokens, shards cannot give it.
    return None if "weight" not in found._parameters and any(map(is_fsdp2, found.modules())) else found


def fully_shard(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    if (wrap := _wrap.get()) is None:
        return original(module, *args, **kwargs)
    for allowed in wrap.offer(module, kwargs.get("ignored_params") or ()):
        original(allowed, *args, **kwargs)
    return module


def get_managed_states(original: Original, *args: Any, **kwargs: Any) -> Any:
    parameters, buffers = original(*args, **kwargs)
    wrap = _wrap.get()
    return (parameters if wrap is None else wrap.adjust(parameters)), buffers


FSDP2_UNITS = Patch(
    id="safe-fsdp2-units",
    fixes="accelerate's FSDP2 wrap keeps ties together, and each weight in a unit that is running when it is used",
    symptom=(
        "ValueError: fully_shard does not support containers that do not implement forward: ...\n"
        "ValueError: Parameter ... is shared with a parameter already managed by another FSDP group\n"
        "RuntimeError: ... got mixed torch.Tensor and DTensor\n"
        "Tied weights drift apart under a size-based wrap"
    ),
    signatures=(
        "is shared with a parameter already managed by another FSDP group",
        "Cannot concatenate overlapping meshes",
    ),
    needs=("scalar-parameters-fsdp2",),
    after=(
        "clip-grad-norm",
        "frozen-base-dtype",
    ),
    cause="""
        accelerate calls `fully_shard` on whatever its policy picks and, since 1.14, on the embedding and the head. It
        picks containers, splits ties, shards a module twice, shards a child whose weight the parent reads, and calls
        `get_input_embeddings` on models that have none. Here each of its calls goes through the wrap rules. Delete
        this patch when `fsdp2_prepare_model` has such rules.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("1.6"), "torch": Range("2.6")},
    upstream="https://github.com/huggingface/accelerate/pull/4171",
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),
        Wrap("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard", fully_shard),
        Wrap(FSDP2_INIT, "_get_managed_states", get_managed_states),
    ),
)
