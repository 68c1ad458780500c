"""Turns on the tools that an environment variable asks for. One that is off is not even imported."""

import importlib

from fsdp_compat.engine import settings, this_process
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.engine.record import Harm, Kind, Patch

# Each module's `targets()` gives its wrappers.
TOOLS = {"FSDP_COMPAT_GUARD": "fsdp_compat.tools.guard", "FSDP_COMPAT_EXPLAIN": "fsdp_compat.tools.explain.automatic"}


def apply() -> None:
    for variable in filter(settings.flag, TOOLS):
        # One record a target, so that a tool works in part where one has moved.
        for number, target in enumerate(importlib.import_module(TOOLS[variable]).targets(), 1):
            if any(map(module_exists, target.modules)):
                name = f"part {number} of {variable}"
                part = Patch(
                    id=name, fixes="", symptom="", kind=Kind.STOP, harm=Harm.HANG, affects={}, targets=(target,)
                )
                this_process.registry.add_tool(part)
