"""Activation checkpointing: FSDP's own, and transformers' `gradient_checkpointing`."""

import functools
import sys
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import (
    computes_in_lower_precision,
    gather,
    has_shards,
    holders_of,
    is_frozen,
    keeps_original_parameters,
)
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import (
    UnitState,
    cast_inputs,
    fsdp_version,
    modules_of,
    param_groups,
    stage_of,
    states_under,
)
from fsdp_compat.fsdp.targets import CHECKPOINT_WRAPPER, FSDP2_STATE
from fsdp_compat.fsdp.tensors import is_compiling
from fsdp_compat.fsdp.units import (
    checkpointed_layer,
    inner,
    is_checkpoint_wrapper,
    is_fsdp1,
    is_managed,
    is_sharded,
    modules_in,
    move_into_layer,
    recomputes,
    uncompiled,
    with_layer,
)
from fsdp_compat.fsdp.wrap_policies import checkpoint_each


def changes_dtype(unit: UnitState) -> bool:
    return any(computes_in_lower_precision(one) and not keeps_original_parameters(one) for one in param_groups(unit))


def first_use(root: UnitState) -> None:
    if fsdp_version(root) == 2:
        return
    for layer in modules_in(modules_of(root)[0]):
        if not vars(layer).get("cast_input_dtype_enabled"):
            continue
        adapters = layer._modules.get("lora_A", {}).values()
        if any(is_fsdp1(adapter) and recomputes(inner(adapter)) and changes_dtype(adapter) for adapter in adapters):
            note(ADAPTERS.id, "a checkpointed adapter gets its input in the same dtype on both runs")
            layer.cast_input_dtype_enabled = False
            marks.on_undo(ADAPTERS.id, layer, lambda layer: setattr(layer, "cast_input_dtype_enabled", True))


ADAPTERS = Patch(
    id="checkpointing-adapters",
    fixes="LoRA trains under FSDP1 with flat parameters, activation checkpointing and mixed precision",
    symptom="CheckpointError: saved metadata has dtype torch.float32, and recomputed metadata torch.bfloat16",
    cause="""
        peft casts an adapter's input to the dtype of `lora_A.weight`, before that layer's own FSDP1 unit has gathered
        it. With flat parameters and mixed precision, the weight is a leftover view: fp32 until the unit has run, and
        half precision after. So activation checkpointing recomputes another tensor than it saved. The patch turns
        peft's cast off for these layers, whose input autocast casts anyway. Delete it when peft no longer asks a
        sharded weight for its dtype.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"peft": Range(), "torch": Range()},
    targets=events.first_use(first_use),
)


WATCHED = "_fsdp_compat_watched"  # a layer's first run has shown whether it draws random numbers


def apply_checkpointing(original: Original, accelerator: Accelerator, model: Module) -> Any:
    by_the_user = checkpoint_wrappers(model)
    model = original(accelerator, model)
    keep_random_state(checkpoint_wrappers(model) - by_the_user)
    return model


def prepare_model(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not getattr(getattr(accelerator.state, "fsdp_plugin", None), "activation_checkpointing", False):
        return original(accelerator, model, *args, **kwargs)
    by_the_user = checkpoint_wrappers(model)
    model = original(accelerator, model, *args, **kwargs)
    if is_fsdp1(uncompiled(model)):
        keep_random_state(checkpoint_wrappers(model) - by_the_user)
    return model


def checkpoint_wrappers(model: Module) -> set[Any]:
    return set(filter(recomputes, modules_in(model)))


def keep_random_state(wrappers: set[Any]) -> None:
    for wrapper in wrappers:
        wrapper.checkpoint_fn = functools.partial(checkpoint_with_random_state, wrapper.checkpoint_fn)
        marks.on_undo(DROPOUT.id, wrapper, drop_random_state)


def drop_random_state(wrapper: Any) -> None:
    if getattr(wrapper.checkpoint_fn, "func", None) is checkpoint_with_random_state:
        (wrapper.checkpoint_fn,) = wrapper.checkpoint_fn.args
        vars(wrapper.checkpoint_fn).pop(WATCHED, None)


def checkpoint_with_random_state(checkpoint: Any, layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
    hidden = tensor is not None and tensor.device.type != "cpu" and not any(value is tensor for value in args)
    if hidden:
        layer, args = functools.partial(call_without_first, layer), (tensor, *args)
    run = functools.partial(checkpoint, layer, *args, preserve_rng_state=True, **kwargs)
    if tensor is None or is_compiling() or WATCHED in vars(checkpoint) or not torch.is_grad_enabled():
        return run()
    vars(checkpoint)[WATCHED] = True
    generator = torch if tensor.device.type == "cpu" else getattr(torch, tensor.device.type, None)
    if generator is None or (not hidden and checkpoint.keywords.get("preserve_rng_state", True)):
        return run()
    before = generator.get_rng_state()
    result = run()
    if not torch.equal(before, generator.get_rng_state()):
        announce(DROPOUT.id, "activation checkpointing recomputes each layer with the dropout masks of its first run")
    return result


def call_without_first(layer: Module, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


DROPOUT = Patch(
    id="checkpointing-dropout",
    fixes="activation checkpointing recomputes a layer with the dropout masks of its first run",
    symptom="With activation_checkpointing under FSDP2, a model with dropout or lora_dropout trains worse",
    cause="""
        accelerate checkpoints FSDP2's layers with `preserve_rng_state=False`. The recomputed forward pass then draws
        other dropout masks, and the gradients belong to no loss. On a GPU the same happens to a layer that gets only
        keyword arguments, under FSDP1 too, because torch looks among the positional ones for the devices whose random
        state it must keep. Delete this patch when both are fixed.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_apply_ac", apply_checkpointing, when={"accelerate": Range("1.8.0")}),
        Wrap("accelerate.accelerator", "Accelerator.prepare_model", prepare_model),
    ),
)


def checkpoint_blocks(original: Original, accelerator: Accelerator, model: Module) -> Any:
    from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy

    if fsdp2_prepare_auto_wrap_policy(accelerator.state.fsdp_plugin, model) is not None:
        return original(accelerator, model)
    from fsdp_compat.features.wrapping.blocks import block_classes

    note(NO_WRAP.id, "with no wrap policy, activation checkpointing takes the model's blocks")
    checkpoint_each(model, tuple(block_classes(model)))
    return model


NO_WRAP = Patch(
    id="checkpointing-no-wrap",
    fixes="activation_checkpointing works with NO_WRAP under FSDP2",
    symptom="In fsdp2_apply_ac: TypeError: 'NoneType' object is not callable",
    cause="""
        Under FSDP2 accelerate picks the layers to checkpoint with the wrap policy, and crashes if there is none. Here
        it then checkpoints the model's blocks. Delete this patch when accelerate does without a policy.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"accelerate": Range("1.8.0")},
    upstream="https://github.com/huggingface/accelerate/issues/3822",
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_apply_ac", checkpoint_blocks),),
)


def checkpoint_in_place(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping.forward_uses import find_uses
    from fsdp_compat.fsdp.user_hooks import watches_pass
    from fsdp_compat.fsdp.weights.module_tree import ModuleTree

    handled = find_uses(ModuleTree(model)).handled
    by_the_user = set(filter(is_checkpoint_wrapper, modules_in(model)))
    model = original(accelerator, model, *args, **kwargs)
    for parent in modules_in(model):
        for name, child in list(parent._modules.items()):
            layer = child
            while layer is not None and is_checkpoint_wrapper(layer) and layer not in by_the_user:
                layer = checkpointed_layer(layer)
            if layer is not child and layer in handled and not watches_pass(layer):  # its hooks must run again too
                announce(
                    KEEPS_CLASS.id, "a checkpointed block that the model tests or sets attributes on gets no wrapper"
                )
                parent._modules[name] = move_into_layer(child)
    return model


def prepare_in_place(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    checkpoints = getattr(plugin, "activation_checkpointing", False) and getattr(plugin, "fsdp_version", 1) == 1
    if not checkpoints or is_sharded(model):
        return original(accelerator, model, *args, **kwargs)
    return checkpoint_in_place(original, accelerator, model, *args, **kwargs)


KEEPS_CLASS = Patch(
    id="checkpointing-keeps-class",
    fixes="with activation_checkpointing, a model that tests its blocks with isinstance takes the same branches",
    symptom="With activation_checkpointing the loss differs, since isinstance(block, Block) is False in forward",
    needs=("safe-fsdp1-units",),  # which keeps FSDP1's own wrapper off such a block
    after=("checkpointing-dropout", "checkpointing-no-wrap"),
    cause="""
        accelerate puts a wrapper in the place of each checkpointed block. A model that asks for the block's class then
        takes another branch, and an attribute that it sets lands on the wrapper. Where `forward` may do either, the
        block stays in its place and checkpoints its own `forward`. That is as right for any other block, and the keys
        of a state dict are the same. Delete this patch when accelerate checkpoints without wrappers.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_apply_ac", checkpoint_in_place, when={"accelerate": Range("1.8.0")}),
        Wrap("accelerate.accelerator", "Accelerator.prepare_model", prepare_in_place),
    ),
)


def pre_forward(original: Original, state: Any, module: Module, args: Any, kwargs: Any) -> Any:
    if stage_of(state) != "PRE_BACKWARD":
        return original(state, module, args, kwargs)
    note(RECOMPUTE.id, "a recomputed unit gets the weights and input dtypes of its first run")
    for group in param_groups(state):
        gather(group)
    return original(state, module, *cast_inputs(state, (args, kwargs)))


RECOMPUTE = Patch(
    id="checkpointing-recompute",
    fixes="gradient_checkpointing works under FSDP2 with mixed precision, and on a layer that runs twice",
    symptom="CheckpointError: saved metadata has dtype torch.bfloat16, and recomputed metadata torch.float32",
    cause="""
        Before torch 2.13, FSDP2 does nothing for a unit that activation checkpointing runs again during backward. The
        unit's inputs are not cast as they were the first time, so the recomputed tensors have other dtypes. If the
        unit ran twice in the forward pass, its weights may also be sharded again by then. Delete this patch when
        torch 2.12 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.4", "2.13.0")},
    upstream="https://github.com/pytorch/pytorch/issues/159359",
    targets=(Wrap(FSDP2_STATE, "FSDPState._pre_forward", pre_forward),),
)


_FUNCTION = "_gradient_checkpointing_func"
_settings = 0  # counts the changes of any model's checkpointing, which may come after its first forward pass


def set_checkpointing(original: Original, *args: Any, **kwargs: Any) -> Any:
    global _settings
    _settings += 1
    return original(*args, **kwargs)


class Reentry(Handler):
    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.checked_at: int | None = None
        self.frozen: list[Any] = []  # FSDP1's groups that the check passed over
        self.replaced: dict[Any, tuple[Any, Any]] = {}  # each module's own function, and ours

    def forward_begun(self, module: Module, *_: Any) -> None:
        if self.checked_at == _settings and (not self.frozen or all(map(is_frozen, self.frozen))):
            return
        self.checked_at = _settings
        self.close()
        holders = [found for found in module.modules() if _reenters(found)]
        layers = [layer for holder in holders for layer in _layers(holder)]
        never_reenters = layers and self.model.fsdp == 1 and _uses_outer_unit(layers, self.root)
        self.frozen = list(filter(is_frozen, self.model.groups)) if layers and self.model.fsdp == 1 else []
        if never_reenters:
            _say("checkpointed layers share an FSDP1 unit, so gradient checkpointing uses use_reentrant=False")
        for holder in holders:
            own = vars(holder)[_FUNCTION]
            run = without_reentry if never_reenters else checkpoint
            ours = functools.partial(run, own.func, *own.args, **own.keywords)
            vars(holder)[_FUNCTION], self.replaced[holder] = ours, (own, ours)

    def close(self) -> None:
        while self.replaced:
            holder, (own, ours) = self.replaced.popitem()
            if vars(holder).get(_FUNCTION) is ours:
                vars(holder)[_FUNCTION] = own


def checkpoint(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only positional tensors are cut off from the graph outside the layer."""
    is_partial = isinstance(function, functools.partial)
    if is_partial and any(getattr(value, "grad_fn", None) for value in function.keywords.values()):
        _say("checkpointed layers get a trained tensor by keyword, so they use use_reentrant=False")
        return without_reentry(original, function, *args, **kwargs)
    return original(function, *args, **kwargs)


def without_reentry(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The layer is recomputed to its end, as with reentry, so its hooks and effects run as often."""
    from torch.utils.checkpoint import set_checkpoint_early_stop

    kwargs["use_reentrant"] = False
    if is_compiling():
        return original(*args, **kwargs)
    with set_checkpoint_early_stop(False):
        return original(*args, **kwargs)


def _say(change: str) -> None:
    note(REENTRANT.id, change)
    warn_once(change)


def _reenters(module: Module) -> bool:
    """Without the keyword, torch's function reenters. Another may not even take it."""
    function = vars(module).get(_FUNCTION)
    if not isinstance(function, functools.partial) or not vars(module).get("gradient_checkpointing"):
        return False
    is_torchs = function.func is sys.modules["torch.utils.checkpoint"].checkpoint
    return function.keywords.get("use_reentrant", is_torchs) is not False


def _layers(holder: Any) -> list[Any]:
    """A layer checkpoints itself in newer transformers. Before, the stack around it did."""
    from torch import nn

    if isinstance(holder, getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())):
        return [holder]
    return [layer for child in holder.children() if isinstance(child, nn.ModuleList) for layer in child]


def _uses_outer_unit(layers: list[Module], root: UnitState) -> bool:
    """A frozen unit has no gradient, whose arrival would free it."""
    units: dict[Any, set[Any]] = {}  # of each module that holds parameters
    for state in states_under(root):
        trained = [group for group in param_groups(state) if not is_frozen(group)]
        freed = [group for group in trained if has_shards(group) or not keeps_original_parameters(group)]
        for module, _ in (holder for group in freed for holder in holders_of(group)):
            units.setdefault(module, set()).add(inner(state))
    insides = (set(layer.modules()) for layer in layers)
    return any(not units[module] <= inside for inside in insides for module in inside if module in units)


REENTRANT = Patch(
    id="checkpointing-reentrant",
    fixes="reentrant gradient checkpointing works when the layers use weights of an outer unit",
    symptom='With gradient_checkpointing and a size-based wrap, backward ends in "size mismatch" or a segfault',
    cause="""
        Reentrant checkpointing, the default before transformers 5, runs a backward pass of its own for each layer.
        FSDP1 frees a unit after the first such pass that reaches it. If the unit lies around the layers, as with a
        size-based wrap, the next layer is recomputed from shards. Under either version such a pass also runs FSDP's
        hooks on a weight that the layers get by keyword, as DeBERTa's do. Where that would happen, this patch has
        transformers checkpoint without reentry, which gives the same gradients. Delete it when transformers 4 is no
        longer supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range(), "transformers": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/2178",
    targets=(
        *events.each_model(Reentry),
        Wrap("transformers.modeling_utils", "PreTrainedModel._set_gradient_checkpointing", set_checkpointing),
    ),
)


_replaying: list[Module] = []  # the layers that are running on a cache which has a snapshot


def forward(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    layer = checkpointed_layer(wrapper)
    if not (torch.is_grad_enabled() and is_managed(getattr(layer, "__self__", layer))):  # or its own `forward`
        return original(wrapper, *args, **kwargs)
    ordinary = (torch.Tensor, tuple, list, dict, int, float, str)  # `is_cache` on these would break a compiled graph
    values = [value for value in (*args, *kwargs.values()) if value is not None and not isinstance(value, ordinary)]
    if caches := [value for value in values if is_cache(type(value))]:
        note(USE_CACHE.id, "activation checkpointing recomputes each layer on the KV cache of its first run")
        wrapper = with_layer(wrapper, replaying(layer, caches))
    return original(wrapper, *args, **kwargs)


def replaying(layer: Module, caches: list[Any]) -> Any:
    before: dict[int, Any] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        if before:
            args, kwargs = tuple(map(rewound, args)), {name: rewound(value) for name, value in kwargs.items()}
        else:
            before.update({id(cache): snapshot(cache) for cache in caches})
        _replaying.append(layer)
        try:
            return layer(*args, **kwargs)
        finally:
            _replaying.pop()

    def rewound(value: Any) -> Any:
        return snapshot(before[id(value)]) if id(value) in before else value  # backward may run more than once

    return run


def snapshot(value: Any) -> Any:
    """A copy of a cache that shares its tensors."""
    kind = type(value)
    if kind is list:
        return [snapshot(item) for item in value]
    if kind is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if not is_cache(kind):
        return value
    unsharded = object.__new__(kind)
    vars(unsharded).update(snapshot(vars(value)))
    return unsharded


def update_state(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer's state is overwritten in place, so the cache first stops sharing it with the snapshot."""
    if _replaying:
        for name in ("conv_states", "recurrent_states", "cumulative_length_linear"):
            if name in vars(layer):
                vars(layer)[name] = cloned(vars(layer)[name])
    return original(layer, *args, **kwargs)


def cloned(state: Any) -> Any:
    if type(state) is dict:
        return {key: cloned(value) for key, value in state.items()}
    return state.clone() if hasattr(state, "clone") else state


def is_cache(kind: type) -> bool:
    """Caches and their layers. Some models define one that inherits from nothing, and a copy harms no other such."""
    if kind.__bases__ == (object,) and kind.__module__.startswith("transformers.models."):
        return True
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


USE_CACHE = Patch(
    id="checkpointing-use-cache",
    fixes="activation checkpointing works on a model with use_cache=True",
    symptom="CheckpointError: Recomputed values for the following tensors have different metadata",
    cause="""
        FSDP's activation checkpointing wraps layers without the model's knowledge, so the model still builds a KV
        cache. The recomputed forward pass appends to that cache a second time and attends to twice the keys. Here it
        gets a copy of the cache as the first run found it, so a prefilled cache works too, and the one that comes
        back is one process's. Delete this patch when transformers' caches survive recomputation.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    upstream="https://github.com/huggingface/transformers/issues/34928",
    targets=(
        Wrap(CHECKPOINT_WRAPPER, "CheckpointWrapper.forward", forward),
        *(
            Wrap("transformers.cache_utils", f"LinearAttentionLayer.update_{kind}_state", update_state, optional=True)
            for kind in ("conv", "recurrent")
        ),
    ),
)
