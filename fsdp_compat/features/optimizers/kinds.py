"""What an optimizer needs, from its class or from what it declares. Imports no torch."""

import inspect
import sys
from typing import Any

from fsdp_compat.engine.library_types import Optimizer

DECLARATION = "needs_whole_parameters"
_LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "torchao", "schedulefree")


def is_instance(value: Any, module: str, name: str) -> bool:
    """The class need not be installed or imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_adafactor(optimizer: Optimizer) -> bool:
    return any(is_instance(optimizer, home, "Adafactor") for home in ("torch.optim", "transformers.optimization"))


def is_muon(optimizer: Optimizer) -> bool:
    return is_instance(optimizer, "torch.optim", "Muon")


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return is_instance(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit")


def is_torchao(optimizer: Optimizer) -> bool:
    homes = "torchao.optim.adam", "torchao.prototype.low_bit_optim.adam"
    return any(is_instance(optimizer, home, "_AdamBase") for home in homes)


def declared(optimizer: Optimizer) -> bool | str | None:
    return inspect.getattr_static(optimizer, DECLARATION, None)  # a constructor may be too early for `__getattr__`


def needs_whole_parameters(optimizer: Optimizer) -> bool:
    if (answer := declared(optimizer)) is not None:
        return bool(answer)
    if is_bitsandbytes(optimizer):
        return getattr(vars(optimizer).get("args"), "max_unorm", 0) > 0  # its LAMB and LARS
    return is_adafactor(optimizer) or is_muon(optimizer)


def updating_class(optimizer: Optimizer) -> type:
    """Find the class whose `step` does the update. A subclass of a library's may put its own `step` around that."""
    return type(optimizer) if declared(optimizer) else next(filter(_is_from_library, type(optimizer).__mro__))


def has_own_step(optimizer: Optimizer) -> bool:
    return not _is_from_library(inspect.unwrap(type(optimizer).step))


def _is_from_library(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES
