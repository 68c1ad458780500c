"""The environment variables."""

import os
import re
from collections.abc import Collection

DISABLE, ENABLE, STRICT = "FSDP_COMPAT_DISABLE", "FSDP_COMPAT_ENABLE", "FSDP_COMPAT_STRICT"


def flag(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def canonical(patch_id: str) -> str:
    return patch_id.strip().lower().replace("_", "-")


def listed_ids(variable: str) -> list[str]:
    """The ids in a variable. Quotes are dropped because env files often pass them on."""
    return [canonical(word) for word in re.findall(r"""[^\s,;'"]+""", os.environ.get(variable, ""))]


def unknown_id(patch_id: str, known: Collection[str]) -> str:
    import difflib

    containing = [name for name in known if patch_id in name]
    nearest = difflib.get_close_matches(patch_id, containing or [*known, "all"], n=1, cutoff=0)
    return f"there is no patch {patch_id!r}; the nearest is {nearest[0]!r}"
