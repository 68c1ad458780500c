"""Opens a loan around `generate`, whichever class defines it."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fsdp_compat.toolkit.owners import inner, is_lent, state_of, units_around
from fsdp_compat.toolkit.units import is_fsdp2, is_sharded, is_unit


def on_ranks_and_sharded(model: Any) -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized()) and is_sharded(model)


def open_loan_of(model: Any) -> Any:
    """The loan that this model runs in, if any."""
    from fsdp_compat.toolkit.loan import loan_of

    unit = next(iter(units_around(model) or filter(is_unit, model.modules())), None)
    return loan_of(unit) if unit is not None and is_lent(state_of(unit)) else None


@contextlib.contextmanager
def generating(model: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Lend the weights for a call of `generate` with these options. Yields the dtype that its inputs should have."""
    import torch

    from fsdp_compat.toolkit.loan import Loan, loan_of, units_of

    models = [found for found in (model, options.get("assistant_model")) if isinstance(found, torch.nn.Module)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(Loan(units_of(*models), apart=options.get("synced_gpus") is not False).open())
        for found in models:
            # generate calls other methods than forward, on the model and on its base model.
            base = getattr(found, "base_model", None)
            around = units_around(found)
            below = units_around(base)[:1] if isinstance(base, torch.nn.Module) else []
            for unit in [*reversed(around), *below]:
                stack.enter_context(loan_of(unit).using(unit))
        around = units_around(model)
        yield loan_of(around[0]).lender(around[0]).input_dtype if around else None


def generate_on_loan(generate: Callable[..., Any], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
        import fsdp_compat

        if fsdp_compat.status(self.patch_id)[0].state is fsdp_compat.State.DISABLED or not self._needs_loan():
            return self.__wrapped__(*args, **kwargs)
        return generate_on_loan(self.__wrapped__, self.model, args, kwargs)

    def _needs_loan(self) -> bool:
        import torch

        if not on_ranks_and_sharded(self.model):
            return False
        # Under FSDP2 a user's own method can be trained through, and a loan would stop that.
        libraries = {kind.__module__.partition(".")[0] for kind in type(self.model).__mro__}
        fsdp2 = any(map(is_fsdp2, units_around(self.model)))
        return bool(libraries & {"transformers", "peft"}) or not (fsdp2 and torch.is_grad_enabled())


def cover_own_generate(module: Any, patch_id: str) -> None:
    """Many models, and peft, run layers in a `generate` of their own before or between calls of the common one."""
    replaced = vars(module).get("generate")
    if isinstance(replaced, OwnGenerate) or inner(module) is not module:
        return
    if callable(replaced) or _defines_generate(type(module)):
        vars(module)["generate"] = OwnGenerate(module, patch_id, replaced)


def _defines_generate(kind: type) -> bool:
    owner = next((base for base in kind.__mro__ if "generate" in vars(base)), None)
    return bool(owner and owner.__name__ != "GenerationMixin" and inspect.isfunction(vars(owner)["generate"]))
