"""Covers a `generate` that is not transformers' common one: Whisper's, peft's or the user's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from fsdp_compat.engine import running
from fsdp_compat.engine.messages import note
from fsdp_compat.features.gathering.generation import generate_gathering, generating, on_ranks_and_sharded
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.redirection import INTERCEPTOR, call_plainly
from fsdp_compat.fsdp.states import is_in_use
from fsdp_compat.fsdp.units import inner

ID = "sharded-generate"


def cover(module: Any) -> None:
    replaced, definer = vars(module).get("generate"), _definer(module)
    if isinstance(replaced, _Generate) or inner(module) is not module:
        return
    is_common = definer.__module__ == "transformers.generation.utils"
    if callable(replaced) or (not is_common and inspect.isfunction(vars(definer).get("generate"))):
        vars(module)["generate"] = _Generate(module, replaced)


def _definer(model: Any) -> type:
    return next((base for base in type(model).__mro__ if "generate" in vars(base)), object)


class _Generate:
    """Stands in for the method on one sharded instance. A copy or a pickle of the model gets the method itself."""

    def __init__(self, model: Any, replaced: Callable[..., Any] | None) -> None:
        self.model, self.replaced = model, replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or inspect.getattr_static(type(self.model), "generate").__get__(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not running.registry.is_on(ID) or not on_ranks_and_sharded(self.model):
            return self.__wrapped__(*args, **kwargs)
        if _definer(self.model).__module__.partition(".")[0] in ("transformers", "peft"):
            return generate_gathering(self.__wrapped__, self.model, args, kwargs)
        if any(map(is_in_use, states_around(self.model))):
            return self.__wrapped__(*args, **kwargs)
        with _following(self.model, kwargs):
            return self.__wrapped__(*args, **kwargs)


@contextlib.contextmanager
def _following(model: Any, options: dict[str, Any]) -> Iterator[None]:
    """The user's method may run no layer, on one rank alone, or be trained through. Its calls show which.

    So weights are gathered from its first call of a layer without gradients, and until its next call with them.
    """
    import torch

    gathers = False

    def swap() -> None:
        """Puts the interceptors on the layers, or takes them off again."""
        for module, other in others.items():
            others[module], vars(module)[INTERCEPTOR] = vars(module).get(INTERCEPTOR), other

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal gathers
        swap()
        try:
            if torch.is_grad_enabled():
                gathers = False
                gathering.close()
            elif not gathers and not any(map(is_in_use, states_around(module))):
                note(ID, "generate gathers the root and each unit in use")
                gathering.enter_context(generating(model, options))
                gathers = True
            return (vars(module)[INTERCEPTOR] or functools.partial(call_plainly, module))(*args, **kwargs)
        finally:
            swap()

    layers = (module for module in model.modules() if next(module.parameters(), None) is not None)
    others: dict[Any, Any] = {module: functools.partial(call, module) for module in layers}
    with contextlib.ExitStack() as gathering:
        swap()
        try:
            yield
        finally:
            swap()
