"""What one unsharded process gets, and the comparison of a sharded model with it."""

import contextlib
import copy
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import toys, variants

ADAM = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0}
Weights = dict[str, torch.Tensor]


def sgd(model: Any, batch: toys.Batch, steps: int = 1, lr: float = 0.1) -> Any:
    """A copy of the model after full-batch SGD."""
    return _trained(model, batch, steps, torch.optim.SGD, {"lr": lr})


def adam(model: Any, batch: toys.Batch, steps: int = 4) -> Any:
    """A copy of the model after full-batch AdamW, as `jobs.trainer` runs it."""
    return _trained(model, batch, steps, torch.optim.AdamW, ADAM)


def _trained(model: Any, batch: toys.Batch, steps: int, kind: type, options: dict[str, float]) -> Any:
    model = copy.deepcopy(model).to(rig.device()).train()
    optimizer = kind([p for p in model.parameters() if p.requires_grad], **options)
    for _ in range(steps):
        model(**toys.on_device(batch))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def weights(model: Any) -> Weights:
    """Every parameter, whole, on CPU and under its plain name. A collective if the model is sharded."""
    found = units.units(model)
    for unit in filter(units.is_fsdp2, found):
        unit.reshard()
    fsdp1 = any(map(units.is_fsdp1, found))
    with FSDP.summon_full_params(model, writeback=False) if fsdp1 else contextlib.nullcontext():
        named = model.named_parameters(remove_duplicate=False)
        whole = {
            name: p.detach().to(rig.device()).full_tensor() if hasattr(p, "full_tensor") else p for name, p in named
        }
        return {units.plain_name(name): p.detach().cpu().clone() for name, p in whole.items()}


def max_diff(got: Weights, want: Weights) -> float:
    """The largest difference between two states; infinite for a missing, misshapen or NaN tensor."""
    worst = 0.0
    for name, tensor in want.items():
        if name not in got or got[name].shape != tensor.shape:
            return float("inf")
        gap = (got[name].float().cpu() - tensor.float().cpu()).abs()
        worst = max(worst, gap.nan_to_num(float("inf"), float("inf")).max().item())
    return worst


def expect_weights(model: Any, want: Any, what: str = "weights", tolerance: float = 1e-4) -> str:
    """Raise Wrong unless the model's weights are those of `want`, a model or its weights."""
    diff = max_diff(weights(model), want if isinstance(want, dict) else weights(want))
    return rig.expect(diff < variants.tolerance(tolerance), f"{what} differ from one process by {diff:.1e}")


def expect_updates(model: Any, want: Any, start: Any) -> str:
    """Raise Wrong unless the model has moved from `start` as `want` has, to within bf16's rounding.

    Train both with SGD, since Adam's step hardly depends on the size of the gradients.
    """
    got, wanted, before = weights(model), weights(want), weights(start)

    def distance(other: Weights) -> float:
        return (
            sum((other[name].float() - tensor.float()).square().sum().item() for name, tensor in wanted.items()) ** 0.5
        )

    gap = distance(got) / distance(before)
    return rig.expect(gap < 0.05, f"the weights' updates differ from one process by {gap:.1%}")
