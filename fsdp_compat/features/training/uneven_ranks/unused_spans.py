"""Keeps the next optimizer step off parts of a flat parameter, by putting back what it overwrote."""

import dataclasses
import functools
import weakref
from typing import Any

from fsdp_compat.engine.messages import warn_once
from fsdp_compat.fsdp.optimizers import around_closure, is_first_claim, run_first
from fsdp_compat.fsdp.passes.flat_usage import Usage


@dataclasses.dataclass
class _Spans:
    now: list[slice]
    left_out: list[slice]  # by the last step


_spans: "weakref.WeakKeyDictionary[Usage, _Spans]" = weakref.WeakKeyDictionary()
_saved: list[tuple[Any, Any, Any]] = []  # (a view of a parameter or its state, its values, whether it has a gradient)


def leave_unchanged(usage: Usage, spans: list[slice]) -> None:
    """Replace the spans of the unit's flat parameter that the next step must leave as they are."""
    if spans or usage in _spans:
        _watch_optimizers()
        _spans.setdefault(usage, _Spans([], [])).now = spans


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    def around(closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its backward pass decides the spans."""
        _restore()
        loss = closure(*args, **kwargs)
        _save(optimizer)
        return loss

    _save(optimizer)
    return around_closure(around, args, kwargs)


def _save(optimizer: Any) -> None:
    _saved.clear()
    by_param = {id(usage.flat_param): spans for usage, spans in _spans.items()}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if (spans := by_param.get(id(param))) and param.grad is not None:
            _warn_of_step_count(optimizer.state.get(param, {}), spans.left_out, spans.now)
            spans.left_out = spans.now
            if is_first_claim(optimizer, __name__):  # ahead of the user's hooks, which may edit those weights
                run_first(optimizer.register_step_post_hook(_restore))
            # Quantized state is scaled by block, so a part of it means nothing alone.
            moments = [value for value in optimizer.state.get(param, {}).values() if _is_like(value, param)]
            for span in spans.now:
                edited = param.grad[span].any()  # by the script, after the backward pass
                views = [tensor.detach()[span] for tensor in (param, *moments)]
                _saved.extend((view, view.clone(), edited) for view in views)


def _warn_of_step_count(state: dict[str, Any], before: list[slice], now: list[slice]) -> None:
    if "step" in state and any(span not in now for span in before):
        warn_once(
            "a parameter that earlier steps left out is stepped with its whole unit's step count, so its updates "
            "differ from one process's. Set use_orig_params=True."
        )


def _restore(*_: Any) -> None:
    for view, before, edited in _saved:
        view.copy_(view.where(edited.to(view.device), before))
    _saved.clear()


def _is_like(value: Any, param: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and value.shape == param.shape and value.is_floating_point()
