"""Takes the driver's import, and its switches, to the workers of Ray Train.

Ray sends a worker the training function and none of the script's imports. The workers are started by a third process:
the controller under Train v2, and a Tune trial under v1. So the import first travels there, inside something that Ray
pickles, and is passed on when that process starts a group of torch workers.

What runs in another process is nested in a function, and uses only the standard library. Ray pickles such code by
value, so it runs where this package is missing too.
"""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from types import ModuleType
from typing import Any

from fsdp_compat.engine import settings, this_process
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.engine.states import State

_WAY_OUT = "Install the same fsdp-compat on every machine, or name it in Ray's runtime_env."


def install(ray: ModuleType) -> None:
    if module_exists("ray.train"):  # not a script's own ray.py
        this_process.registry.add_tool(_TOOL)


def _switches() -> dict[str, str]:
    """This process's variables, with what `undo` and `apply` have changed since."""
    found = {name: value for name, value in os.environ.items() if name.startswith("FSDP_COMPAT_")}
    statuses = this_process.registry.status()
    undone = [one.id for one in statuses if one.state is State.DISABLED and "undo()" in one.reason]
    applied = [one.id for one in statuses if one.patch.opt_in and this_process.registry.is_on(one.id)]
    for variable, ids in ((settings.DISABLE, undone), (settings.ENABLE, applied)):
        if ids:
            found[variable] = ",".join(dict.fromkeys([*settings.listed_ids(variable), *ids]))
    return found


def _courier() -> Any:
    """An object that imports this package in the process that unpickles it."""
    switches, is_strict, home = _switches(), settings.flag(settings.STRICT), (platform.node(), os.getpid())

    class Courier:
        @staticmethod
        def release() -> str | None:
            """Asked without an import, which could not be taken back."""
            if not all(map(importlib.util.find_spec, ("fsdp_compat", "packaging", "wrapt"))):
                return None
            try:
                return importlib.metadata.version("fsdp-compat")
            except importlib.metadata.PackageNotFoundError:
                return "a checkout"

        @staticmethod
        def deliver() -> None:
            for name, value in switches.items():
                os.environ.setdefault(name, value)  # the user may have given the workers their own
            importlib.import_module("fsdp_compat")

        def __getstate__(self) -> bool:
            return True  # without a state, pickle skips `__setstate__`

        def __setstate__(self, state: bool) -> None:
            if (platform.node(), os.getpid()) == home:  # Tune unpickles its own copy
                return
            if self.release():
                self.deliver()
            if __name__ in sys.modules:  # an earlier release would not pass the import on
                return
            problem = f"fsdp_compat: missing or too old on {platform.node()}, so Ray's workers do not get the import."
            if is_strict:
                raise ModuleNotFoundError(f"{problem} {_WAY_OUT}")
            print(problem, _WAY_OUT, file=sys.stderr, flush=True)

    return Courier()


def _to_controller(original: Original, callback: Any, /, *args: Any, **kwargs: Any) -> None:
    original(callback, *args, **kwargs)
    callback._fsdp_compat_courier = _courier()


def _to_trial(original: Original, *args: Any, **kwargs: Any) -> Any:
    trainable = original(*args, **kwargs)  # a new class, which Tune leaves out of the state that it saves
    trainable._fsdp_compat_courier = _courier()
    return trainable


def _to_workers(original: Original, self: Any, worker_group: Any, *args: Any, **kwargs: Any) -> Any:
    """All get it or none does: a patched rank would wait in a collective that the others never join."""
    courier = _courier()
    releases = worker_group.execute(courier.release)
    if all(releases) and len(set(releases)) == 1:
        worker_group.execute(courier.deliver)
    else:
        hosts = worker_group.execute(platform.node)
        found = sorted({f"{host} has {release or 'none'}" for host, release in zip(hosts, releases, strict=True)})
        message = f"no Ray worker gets the driver's import, since {', '.join(found)}. {_WAY_OUT}"
        if settings.flag(settings.STRICT):
            raise FsdpCompatError(message)
        warn_once(message)
    return original(self, worker_group, *args, **kwargs)


_V2_SETUP = "ray.train.v2._internal.callbacks.backend_setup"
# No patch: the workers need FSDP_COMPAT_DISABLE=all and the tools' switches too.
_TOOL = Patch(
    id="the import in Ray's workers",
    fixes="",
    symptom="",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={},
    targets=(
        Wrap(_V2_SETUP, "BackendSetupCallback.__init__", _to_controller, when={"ray": Range("2.43")}),
        Wrap("ray.tune.trainable.function_trainable", "wrap_function", _to_trial),
        Wrap("ray.train.torch.config", "_TorchBackend.on_start", _to_workers),
    ),
)
