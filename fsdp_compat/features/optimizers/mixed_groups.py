"""torch's foreach and fused kernels take a group in one call, and refuse a list of both DTensors and plain tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.features.optimizers import kinds
from fsdp_compat.fsdp.optimizers import bare_step, stand_in
from fsdp_compat.fsdp.tensors import is_dtensor


def steps_by_element(optimizer: Optimizer) -> bool:
    """Is its update one of torch's, which the split of a group does not change?"""
    kind = kinds.updating_class(optimizer)
    is_torchs = kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
    return is_torchs and not kinds.needs_whole_parameters(optimizer)


def plan_split_step(optimizer: Optimizer, replicas: set[Any]) -> Callable[[], object] | None:
    """It serves only `replicas`. Any other whole parameter has its own rank's gradient, so torch's error stays."""
    refused = []
    for group in optimizer.param_groups:
        stepped = [parameter for parameter in group["params"] if parameter.grad is not None and parameter.ndim]
        whole = [parameter for parameter in stepped if not is_dtensor(parameter)]
        if 0 < len(whole) < len(stepped) and _takes_lists(group, whole[0]):
            refused += whole
    return functools.partial(_split_step, optimizer) if refused and replicas.issuperset(refused) else None


def _takes_lists(group: dict[str, Any], parameter: Tensor) -> bool:
    foreach = group.get("foreach", False)
    return bool(group.get("fused") or (not parameter.is_cpu if foreach is None else foreach))


def _split_step(optimizer: Optimizer) -> None:
    split = stand_in(optimizer, {})
    split.state = optimizer.state
    split.param_groups = [
        {**group, "params": [parameter for parameter in group["params"] if is_dtensor(parameter) is is_sharded]}
        for group in optimizer.param_groups
        for is_sharded in (True, False)
    ]
    bare_step(kinds.updating_class(optimizer), split)
