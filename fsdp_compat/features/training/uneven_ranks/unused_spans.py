"""Keeps the next optimizer step off parts of a flat parameter, by putting back what it overwrote."""

import dataclasses
import functools
from typing import Any

from fsdp_compat.engine.library_types import Optimizer
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.features.optimizers.step_hooks import StepWatch, hook_step
from fsdp_compat.fsdp.optimizers import around_closure, held_by
from fsdp_compat.fsdp.passes.flat_usage import Usage

ID = "unused-parameters-fsdp1"


@dataclasses.dataclass
class _Spans:
    now: list[slice]
    left_out: list[slice]  # by the last step


class UnusedSpans:
    """The spans of one model's flat parameters."""

    def __init__(self) -> None:
        self.spans: dict[Usage, _Spans] = {}
        self.saved: list[tuple[Any, Any, Any]] = []  # a view, its values, and whether the script gave it a gradient

    def leave_unchanged(self, usage: Usage, spans: list[slice]) -> None:
        """Replace the spans of the unit's flat parameter that the next step must leave as they are."""
        if spans or usage in self.spans:
            _steps.add(ID, self)
            self.spans.setdefault(usage, _Spans([], [])).now = spans

    def save(self, optimizer: Optimizer) -> None:
        self.saved.clear()
        by_param = {id(usage.flat_param): spans for usage, spans in self.spans.items()}
        for param in held_by(optimizer):
            if (spans := by_param.get(id(param))) and param.grad is not None:
                state = optimizer.state.get(param, {})
                _warn_of_step_count(state, spans.left_out, spans.now)
                spans.left_out = spans.now
                hook_step(ID, optimizer, None, _restore)
                # Quantized state is scaled by block, so a part of it means nothing alone.
                moments = [value for value in state.values() if _is_like(value, param)]
                for span in spans.now:
                    edited = param.grad[span].any()  # by the script, after the backward pass
                    views = [tensor.detach()[span] for tensor in (param, *moments)]
                    self.saved.extend((view, view.clone(), edited) for view in views)

    def close(self) -> None:
        _steps.remove(self)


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


def _warn_of_step_count(state: dict[str, Any], before: list[slice], now: list[slice]) -> None:
    if "step" in state and any(span not in now for span in before):
        warn_once(
            "a parameter that earlier steps left out is stepped with its whole unit's step count, so its updates "
            "differ from one process's. Set use_orig_params=True."
        )


def _is_like(value: Any, param: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and value.shape == param.shape and value.is_floating_point()


_steps = StepWatch[UnusedSpans](_before_step)
