"""Keeps the next optimizer step off parts of a flat parameter, by putting back what it overwrote."""

import functools
from typing import Any

from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.features.optimizers import kinds
from fsdp_compat.features.optimizers.step_hooks import StepWatch, hook_step
from fsdp_compat.features.optimizers.table import record_of
from fsdp_compat.fsdp.optimizers import around_closure, held_by
from fsdp_compat.fsdp.passes.flat_usage import Usage

ID = "unused-parameters-fsdp1"


class UnusedSpans:
    """The spans of one model's flat parameters."""

    def __init__(self) -> None:
        self.spans: dict[Usage, list[slice]] = {}
        self.saved: list[tuple[Any, Any, Any]] = []  # a view, its values, and whether the script gave it a gradient

    def leave_unchanged(self, usage: Usage, spans: list[slice]) -> None:
        """Replace the spans of the unit's flat parameter that the next step must leave as they are."""
        if spans or usage in self.spans:
            _steps.add(ID, self)
            self.spans[usage] = spans

    def save(self, optimizer: Optimizer) -> None:
        from fsdp_compat.features.optimizers.step_counts import counts_of

        self.saved.clear()
        by_param = {id(usage.flat_param): spans for usage, spans in self.spans.items()}
        for param in held_by(optimizer):
            if id(param) not in by_param or param.grad is None:
                continue
            state, counts = optimizer.state.get(param, {}), counts_of(optimizer, param)
            _hook(optimizer, is_counting=counts is not None)
            # The script may have edited the gradient since the backward pass.
            left_out = [(span, param.grad[span].any()) for span in by_param[id(param)]]
            if counts:
                counts.expect(state, left_out)
            # Quantized state is scaled by block, so a part of it means nothing alone.
            moments = [value for value in state.values() if _is_like(value, param)]
            for span, edited in left_out:
                views = [tensor.detach()[span] for tensor in (param, *moments)]
                self.saved.extend((view, view.clone(), edited) for view in views)

    def close(self) -> None:
        _steps.remove(self)


def _hook(optimizer: Optimizer, is_counting: bool) -> None:
    from fsdp_compat.features.optimizers.step_counts import counting_hooks

    if not is_counting or ID in record_of(optimizer).hooks:
        return hook_step(ID, optimizer, None, _restore)
    before, update = counting_hooks(type(optimizer), kinds.updating_class(optimizer))

    def after(*call: Any) -> None:
        update(*call)
        _restore()

    hook_step(ID, optimizer, before, after)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    _save(optimizer)
    return around_closure(functools.partial(_run_closure, optimizer), args, kwargs)


def _run_closure(optimizer: Optimizer, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its backward pass decides the spans."""
    _restore()
    loss = closure(*args, **kwargs)
    _save(optimizer)
    return loss


def _save(optimizer: Optimizer) -> None:
    for unused in _steps.owners():
        unused.save(optimizer)


def _restore(*_: Any) -> None:
    for unused in _steps.owners():
        for view, before, edited in unused.saved:
            view.copy_(view.where(edited.to(view.device), before))
        unused.saved.clear()


def _is_like(value: Any, param: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and value.shape == param.shape and value.is_floating_point()


_steps = StepWatch[UnusedSpans](_before_step)
