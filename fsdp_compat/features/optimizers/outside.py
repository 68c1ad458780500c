"""Trainable parameters that lie in no sharded model, such as a loss's own, and that all ranks are to train as one."""

from typing import Any

_SHARED = "_fsdp_compat_trained_together"


def share(parameters: list[Any]) -> None:
    for parameter in parameters:
        vars(parameter)[_SHARED] = True


def is_shared(parameter: Any) -> bool:
    return _SHARED in vars(parameter)
