"""Covers a `generate` that is not transformers' common one: Whisper's or peft's.

A user's own runs as it is, since it may train, edit weights or run on one rank. The calls that it makes are covered.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine import marks, this_process
from fsdp_compat.engine.library_types import Module
from fsdp_compat.features.generate.generation import generate_gathering, on_ranks_and_sharded
from fsdp_compat.fsdp.units import inner

ID = "sharded-generate"


def cover(module: Module) -> None:
    if not hasattr(type(module), "generate"):
        return
    replaced, definer = vars(module).get("generate"), _definer(module)
    if isinstance(replaced, _Generate) or inner(module) is not module:
        return
    is_of_library = definer.__module__.partition(".")[0] in ("transformers", "peft")
    if is_of_library and (callable(replaced) or definer.__module__ != "transformers.generation.utils"):
        vars(module)["generate"] = _Generate(module, replaced)
        marks.on_undo(ID, module, uncover)


def uncover(module: Module) -> None:
    if isinstance(cover := vars(module).get("generate"), _Generate):
        del vars(module)["generate"]
        if cover.replaced is not None:
            vars(module)["generate"] = cover.replaced


def _definer(model: Module) -> type:
    return next((base for base in type(model).__mro__ if "generate" in vars(base)), object)


class _Generate:
    """Stands in for the method on one sharded instance. A copy or a pickle of the model gets the method itself."""

    def __init__(self, model: Module, replaced: Callable[..., Any] | None) -> None:
        self.model, self.replaced = model, replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or inspect.getattr_static(type(self.model), "generate").__get__(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not this_process.registry.is_on(ID) or not on_ranks_and_sharded(self.model):
            return self.__wrapped__(*args, **kwargs)
        return generate_gathering(self.__wrapped__, self.model, args, kwargs)
