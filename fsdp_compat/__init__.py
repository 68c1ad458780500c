"""Import this at the top of a script to fix known FSDP faults in the installed libraries.

The import loads none of torch, transformers or accelerate: each patch goes in when its target module is imported.
"""

import importlib
from typing import Any

import wrapt

from fsdp_compat.engine import settings, this_process
from fsdp_compat.engine.errors import FsdpCompatError, FsdpCompatWarning, GuardError
from fsdp_compat.engine.record import Harm, Kind, Patch
from fsdp_compat.engine.registry import Registry, discover
from fsdp_compat.engine.states import PatchStatus, State
from fsdp_compat.fsdp import dynamo, tracking
from fsdp_compat.tools import switches

__version__ = "0.2.0"
__all__ = [
    "FsdpCompatError",
    "FsdpCompatWarning",
    "GuardError",
    "Harm",
    "Kind",
    "Patch",
    "PatchStatus",
    "State",
    "apply",
    "status",
    "undo",
]

_NEED_TORCH = {"explain": "fsdp_compat.tools.explain", "gathered": "fsdp_compat.features.generate.whole_model"}
_registry = this_process.registry = Registry(discover(), tracking.BASE)


def status(*ids: str, load: bool = False) -> list[PatchStatus]:
    """The state of the named patches, or of all. `load=True` first imports their targets, so that none is pending.

    Here, in `apply` and in `undo`, the name of a job, such as "checkpoints", stands for its patches.
    """
    return _registry.status(*ids, load=load)


def apply(*ids: str) -> list[PatchStatus]:
    """Apply the named patches, or all that the import applies. An opt-in patch must be named by its own id.

    A patch that FSDP_COMPAT_DISABLE names stays off; one that FSDP_COMPAT_ONLY leaves out does unless it is named here.
    Call it on every rank, before the model is sharded. Applying twice is harmless.
    """
    return _registry.apply(*ids)


def undo(*ids: str) -> list[PatchStatus]:
    """Take out the named patches, or all, and put back the very objects that they replaced."""
    return _registry.undo(*ids)


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(_NEED_TORCH[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


dynamo.install()
for _variable in (settings.QUIET, settings.STRICT):
    settings.flag(_variable)  # a bad value should draw its warning now
switches.apply()
apply()
wrapt.register_post_import_hook("fsdp_compat.tools.ray_train:install", "ray")
