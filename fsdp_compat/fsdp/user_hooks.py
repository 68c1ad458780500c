"""Finds the user's own code in a pass, a save or a load. It expects the libraries' way, on every rank."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.module import _WrappedHook

from fsdp_compat.engine.library_types import Module, Optimizer

_OURS = tuple(f"fsdp_compat.{layer}." for layer in ("patches", "features", "fsdp", "tools"))
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "peft.", "bitsandbytes.", *_OURS)
_SAVING = ("_state_dict_pre_hooks", "_state_dict_hooks"), ("state_dict", "_save_to_state_dict", "get_extra_state")
_BEFORE_LOADING = ("_load_state_dict_pre_hooks",), ("load_state_dict", "_load_from_state_dict")


def home_of(function: Any) -> str:
    """The name of the module that defines a hook or a method."""
    function = function.hook if isinstance(function, _WrappedHook) else function
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def watches_pass(module: Module) -> bool:
    """Does it have a forward hook of the user's?"""
    return bool(_own(module, ("_forward_pre_hooks", "_forward_hooks"), ()))


def watches_passes(model: Module) -> bool:
    return any(map(watches_pass, model.modules()))


def takes_part_in_passes(model: Module) -> bool:
    """Through a hook, an attention function, or a module with a `forward` of the user's."""
    registered = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    attention = registered.get(getattr(getattr(model, "config", None), "_attn_implementation", None))
    if attention and not home_of(attention).startswith(_LIBRARIES):
        return True
    return watches_passes(model) or has_own_forward(model)


def has_own_forward(model: Module) -> bool:
    return any(_own(kind, (), ("forward",)) for kind in set(map(type, model.modules())))


def takes_part_in_saving(model: Module) -> bool:
    return any(_own(module, *_SAVING) for module in model.modules())


def edits_what_is_loaded(model: Module) -> bool:
    return any(_own(module, *_BEFORE_LOADING) for module in model.modules())


def hooks_after_loading(model: Module) -> Iterator[tuple[Any, Any]]:
    """Each with its module, children first."""
    for module in reversed(list(model.modules())):
        yield from ((hook, module) for hook in _own(module, ("_load_state_dict_post_hooks",), ()))


def drop_hooks_after_loading(copied: Module) -> None:
    """The copy gets a table of its own, so the module that it was made from keeps them."""
    copied._load_state_dict_post_hooks = {}


def saves_its_own_way(optimizer: Optimizer) -> bool:
    tables = "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
    return bool(_own(optimizer, tables, ("state_dict",)))


def before_loading(module: Module, hook: Any) -> Any:
    """Register a load_state_dict pre-hook, which torch 2.1 has no public way to."""
    return module._register_load_state_dict_pre_hook(hook)


def _own(owner: Any, tables: tuple[str, ...], methods: tuple[str, ...]) -> list[Any]:
    hooks = [hook for table in tables for hook in vars(owner).get(table, {}).values()]
    found = [*hooks, *(getattr(owner, method) for method in methods)]
    homes = (f"{home_of(function)}." for function in found)
    # torch's quantizers resize their buffers as they load.
    return [f for f, home in zip(found, homes, strict=True) if not home.startswith(_LIBRARIES) or "torch.ao." in home]
