"""The state with which torch's own optimizers take their first step, for loaders that demand some."""

from typing import Any

import torch

from fsdp_compat.engine.library_types import Optimizer, Tensor


def state_before_first_step(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """It is empty if no zeros would give that step."""
    kind, momentum = type(optimizer), ["momentum_buffer"] * bool(group.get("momentum"))
    if kind is torch.optim.SGD:
        return {} if group["dampening"] else {name: torch.zeros_like(parameter) for name in momentum}
    scalars = {"step": torch.tensor(0.0)}
    if kind is torch.optim.NAdam:
        scalars["mu_product"] = torch.tensor(1.0)
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam):
        moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
    elif kind is torch.optim.Adamax:
        moments = ["exp_avg", "exp_inf"]
    elif kind is torch.optim.Adadelta:
        moments = ["square_avg", "acc_delta"]
    elif kind is torch.optim.RMSprop:
        moments = ["square_avg", *momentum, *["grad_avg"] * bool(group["centered"])]
    else:
        return {}
    return scalars | {name: torch.zeros_like(parameter) for name in moments}
