"""The environment variables."""

import os
import re
import string
from collections.abc import Collection

from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.record import JOBS

DISABLE, ENABLE, ONLY = "FSDP_COMPAT_DISABLE", "FSDP_COMPAT_ENABLE", "FSDP_COMPAT_ONLY"
STRICT, QUIET = "FSDP_COMPAT_STRICT", "FSDP_COMPAT_QUIET"
_ON, _OFF = ("1", "true", "t", "yes", "y", "on"), ("", "0", "false", "f", "no", "n", "off", "none")


def flag(variable: str) -> bool:
    """Quotes are dropped because env files often pass them on."""
    text = os.environ.get(variable, "").strip(string.whitespace + "'\"")
    if text.lower() not in _ON + _OFF:
        warn_once(f"{variable}={text!r} is neither on nor off, and is taken as on. Write 1 or 0.")
    return text.lower() not in _OFF


def canonical(patch_id: str) -> str:
    return patch_id.strip().lower().replace("_", "-")


def listed_ids(variable: str) -> list[str]:
    return [canonical(word) for word in re.findall(r"""[^\s,;'"]+""", os.environ.get(variable, ""))]


def unknown_id(patch_id: str, known: Collection[str]) -> str:
    import difflib

    names = [*known, *JOBS]
    containing = [name for name in names if patch_id in name]
    nearest = difflib.get_close_matches(patch_id, containing or [*names, "all"], n=1, cutoff=0)
    return f"there is no patch {patch_id!r}; the nearest is {nearest[0]!r}"
