"""Turns on the tools that an environment variable asks for. One that is off is not even imported."""

import functools
import importlib
from types import ModuleType

from fsdp_compat import settings
from fsdp_compat.hooks import after_import
from fsdp_compat.install import Install, MovedTarget
from fsdp_compat.locate import module_exists
from fsdp_compat.problems import FsdpCompatError, warn_once
from fsdp_compat.record import Wrap

# Each module's `targets()` gives its wrappers. They are no patches: FSDP_COMPAT_DISABLE and undo() leave them on.
TOOLS = {"FSDP_COMPAT_GUARD": "fsdp_compat.guard", "FSDP_COMPAT_EXPLAIN": "fsdp_compat.report.automatic"}
_on: set[str] = set()


def apply() -> None:
    for variable, tool in TOOLS.items():
        if settings.flag(variable) and variable not in _on:
            targets = importlib.import_module(tool).targets()
            _on.add(variable)
            for target in targets:
                if module := next(filter(module_exists, target.modules), None):
                    after_import(module, functools.partial(_install, variable, target))


def _install(variable: str, target: Wrap, module: ModuleType) -> None:
    try:
        install = Install(module, target)
    except MovedTarget as error:
        message = f"{variable} works only in part with this release: {error}"
        if settings.flag(settings.STRICT):
            raise FsdpCompatError(message) from None
        return warn_once(message)
    if install.wanted:
        install.put_in()
