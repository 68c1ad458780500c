"""Adds errors of the size of rounding to every module's output. How far that moves a run is what rounding explains."""

import functools
import weakref
from typing import Any

import torch

from fsdp_compat import rig

_seeds: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def enable(size: float, run: int) -> None:
    """An even run mirrors the one before it, so a value near a threshold is pushed to both sides."""
    pair, is_mirrored = divmod(run + 1, 2)
    hook = functools.partial(_perturbed, -size if is_mirrored else size, pair)
    torch.nn.modules.module.register_module_forward_hook(hook)


def _perturbed(size: float, pair: int, module: Any, inputs: Any, output: Any) -> Any:
    if type(output) is not torch.Tensor or not output.is_floating_point() or output.is_meta:
        return None
    # One seed a module: a recomputation must give the same, and the script's random numbers must stay as they are.
    seed = _seeds.setdefault(module, 10**5 * pair + len(_seeds))
    dice = torch.Generator().manual_seed(seed)
    of_weights = torch.rand(output.shape[-1:], generator=dice, device="cpu")  # alike for all rows
    of_values = torch.rand(output.shape, generator=dice.manual_seed(seed + 10**6 * (1 + rig.rank())), device="cpu")
    factor = 1 + 2 * size * (of_weights + of_values - 1)
    return (output * factor.to(output.device)).to(output.dtype)
