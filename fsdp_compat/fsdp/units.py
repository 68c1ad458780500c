"""Tells FSDP1 from FSDP2 and finds a model's units. Imports no torch, so a patch file may import it at the top."""

import functools
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.targets import CHECKPOINT_WRAPPER

Holder = tuple[Any, str]  # a module, and the name under which it holds a tensor or a child

FLAT_PARAMETER = "_flat_param"  # its name among a module's parameters
_MARK = "_is_fsdp_managed_module"
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_unit_classes: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def _is_instance(value: Any, module: str, name: str) -> bool:
    # A class whose module was never imported has no instances.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_fsdp1(module: Module) -> bool:
    """Is this an FSDP1 wrapper?"""
    return _is_instance(module, "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")


def is_fsdp2(module: Module) -> bool:
    """Was `fully_shard` called on this module?"""
    if _is_instance(module, "torch.distributed.fsdp._fully_shard._fully_shard", "FSDPModule"):
        # torch's `replicate` reuses FSDP2's machinery and shards nothing.
        return not _is_instance(module, "torch.distributed._composable.replicate_with_fsdp", "ReplicateModule")
    return _is_instance(module, "torch.distributed._composable.fsdp.fully_shard", "FSDPModule")


def is_unit(module: Module) -> bool:
    return is_fsdp1(module) or is_fsdp2(module)


def is_of_unit_class(module: Module) -> bool:
    """This is `is_unit`, asked once for each class."""
    if (answer := _unit_classes.get(type(module))) is None:
        answer = _unit_classes[type(module)] = is_unit(module)
    return answer


def is_managed(module: Module) -> bool:
    """Is this module a unit, or inside one? torch marks the modules inside."""
    return is_unit(module) or bool(vars(module).get(_MARK))


def is_sharded(model: Module) -> bool:
    """Does FSDP manage any part of this model? Walks the model, so keep it off paths that run for every layer."""
    if not _is_instance(model, "torch.nn", "Module"):
        return False
    if vars(model).get(_MARK) or is_of_unit_class(model):
        return True
    modules = modules_in(model)
    return bool(_units_among(modules)) or any(vars(module).get(_MARK) for module in modules)


def modules_in(model: Module, into_units: bool = True) -> list[Any]:
    """List what `modules()` yields, several times as fast. Without `into_units`, it ends at each inner unit."""
    found = {model: None}
    _add_children(model, found, into_units)
    return list(found)


def _add_children(module: Module, found: dict[Any, None], into_units: bool) -> None:
    for child in module._modules.values():
        if child is not None and child not in found:
            found[child] = None
            if child._modules and (into_units or not is_of_unit_class(child)):
                _add_children(child, found, into_units)


def units(model: Module) -> list[Any]:
    """List the units at or below this module, parents first."""
    return _units_among(modules_in(model))


def _units_among(modules: list[Module]) -> list[Any]:
    one_of_each = {type(module): module for module in modules}
    classes = {cls for cls, module in one_of_each.items() if is_of_unit_class(module)}
    return [module for module in modules if type(module) in classes]


def inner(unit: Any) -> Any:
    """Return the user's module."""
    return unit._fsdp_wrapped_module if is_fsdp1(unit) else unit


def uncompiled(model: Module) -> Any:
    return getattr(model, "_orig_mod", model)


def compiled_module(model: Module) -> Any:
    """Return what this very module wraps for torch.compile, if anything."""
    return model._modules.get("_orig_mod")


def is_checkpoint_wrapper(module: Module) -> bool:
    return "_checkpoint_wrapped_module" in module._modules


def recomputes(module: Module) -> bool:
    """Is this a wrapper for activation checkpointing, and not for offloading activations?"""
    return _is_instance(module, CHECKPOINT_WRAPPER, "CheckpointWrapper")


def checkpointed_layer(wrapper: Any) -> Any:
    return wrapper._checkpoint_wrapped_module


def with_layer(wrapper: Any, layer: Module) -> Any:
    """Make a stand-in for a checkpoint wrapper, whose forward runs another layer."""
    return SimpleNamespace(**vars(wrapper) | {"_checkpoint_wrapped_module": layer})


def move_into_layer(wrapper: Any) -> Module:
    """Return the layer, whose own `forward` now does what these checkpoint wrappers did around it."""
    innermost = wrapper
    while is_checkpoint_wrapper(checkpointed_layer(innermost)):
        innermost = checkpointed_layer(innermost)
    layer = innermost._modules.pop("_checkpoint_wrapped_module")
    own = vars(layer).get("forward") or functools.partial(_forward_of_class, layer)
    vars(innermost)["_checkpoint_wrapped_module"], vars(layer)["forward"] = own, wrapper.forward
    return layer


def _forward_of_class(layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A script may replace it later."""
    return type(layer).forward(layer, *args, **kwargs)


def bare(module: Module) -> Any:
    """Return the module inside any activation-checkpoint, torch.compile or FSDP1 wrappers."""
    for name in _WRAPPED:
        if name in module._modules:  # a scripted module's table has no `get`
            return bare(module._modules[name])
    return module


def class_name(module: Module) -> str:
    """Return the name that the class has on one process."""
    return type(bare(module)).__name__.removeprefix("FSDP")


def plain_name(name: str, keep_compiled: bool = False) -> str:
    """Take from a module's or tensor's name the parts that FSDP1, activation checkpointing and torch.compile add."""
    parts = name.split(".")
    kept = [part for part in parts if part not in _WRAPPED or (keep_compiled and part == "_orig_mod")]
    return ".".join(kept).rstrip(".")
