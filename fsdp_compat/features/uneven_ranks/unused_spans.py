"""Keeps the next optimizer step off parts of a flat parameter, by putting back what it overwrote."""

import functools
from typing import Any

from fsdp_compat.engine.messages import warn_once

_SPANS, _LEFT_OUT = "_fsdp_compat_unused_spans", "_fsdp_compat_left_out"
_saved: list[tuple[Any, Any, Any]] = []  # (a view of a parameter or its state, its values, whether it has a gradient)


def leave_unchanged(flat_param: Any, spans: list[slice]) -> None:
    """Replace the spans that the next step must leave as they are."""
    if spans:
        _watch_optimizers()
        vars(flat_param)[_SPANS] = spans
    else:
        vars(flat_param).pop(_SPANS, None)


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_save)
    register_optimizer_step_post_hook(_restore)


def _save(optimizer: Any, args: Any, kwargs: Any) -> None:
    _saved.clear()
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        spans = vars(param).get(_SPANS, [])
        if param.grad is not None and _LEFT_OUT in vars(param):
            _warn_of_step_count(optimizer.state.get(param, {}), vars(param).pop(_LEFT_OUT), spans)
        if spans and param.grad is not None:
            vars(param)[_LEFT_OUT] = spans
            # Quantized state is scaled by block, so a part of it means nothing alone.
            moments = [value for value in optimizer.state.get(param, {}).values() if _is_like(value, param)]
            for span in spans:
                edited = param.grad[span].any()  # by the script, after the backward pass
                views = [tensor.detach()[span] for tensor in (param, *moments)]
                _saved.extend((view, view.clone(), edited) for view in views)


def _warn_of_step_count(state: dict[str, Any], before: list[slice], now: list[slice]) -> None:
    if "step" in state and any(span not in now for span in before):
        warn_once(
            "a parameter that earlier steps left out is stepped with its whole unit's step count, so its updates "
            "differ from one process's. Set use_orig_params=True."
        )


def _restore(optimizer: Any, args: Any, kwargs: Any) -> None:
    for view, before, edited in _saved:
        view.copy_(view.where(edited.to(view.device), before))
    _saved.clear()


def _is_like(value: Any, param: Any) -> bool:
    import torch

    return type(value) is torch.Tensor and value.shape == param.shape and value.is_floating_point()
