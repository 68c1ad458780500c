"""Finds code of the user's own that takes part in saving or loading. It expects the libraries' way, on every rank."""

from collections.abc import Iterator
from typing import Any

from torch.nn.modules.module import _WrappedHook

from fsdp_compat.toolkit.ranks import on_any_rank

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
_SAVING = ("_state_dict_pre_hooks", "_state_dict_hooks"), ("state_dict", "_save_to_state_dict")
_BEFORE_LOADING = ("_load_state_dict_pre_hooks",), ("load_state_dict", "_load_from_state_dict")


def home_of(function: Any) -> str:
    """The name of the module that defines a hook or a method."""
    function = function.hook if isinstance(function, _WrappedHook) else function
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def takes_part_in_saving(model: Any) -> bool:
    return any(_own(module, *_SAVING) for module in model.modules())


def hooked_on_any_rank(layout: Any) -> bool:
    """As `takes_part_in_saving`. A collective if the save is one: a script may register its hook on rank 0 alone."""
    hooked = takes_part_in_saving(layout.model)
    return on_any_rank(hooked, layout.group) if layout.needs_gather else hooked


def edits_what_is_loaded(model: Any) -> bool:
    return any(_own(module, *_BEFORE_LOADING) for module in model.modules())


def hooks_after_loading(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its module, children first."""
    for module in reversed(list(model.modules())):
        yield from ((hook, module) for hook in _own(module, ("_load_state_dict_post_hooks",), ()))


def saves_its_own_way(optimizer: Any) -> bool:
    tables = "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
    return bool(_own(optimizer, tables, ("state_dict",)))


def _own(owner: Any, tables: tuple[str, ...], methods: tuple[str, ...]) -> list[Any]:
    hooks = [hook for table in tables for hook in vars(owner).get(table, {}).values()]
    found = [*hooks, *(getattr(owner, method) for method in methods)]
    return [function for function in found if home_of(function).partition(".")[0] not in _LIBRARIES]
