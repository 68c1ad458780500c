"""How the package speaks to the user short of an error: its warning, its printed line and its log line."""

import logging
import os
import sys
import warnings

from fsdp_compat.engine.errors import FsdpCompatWarning

logger = logging.getLogger("fsdp_compat")
_said: set[object] = set()


def warn_once(message: str) -> None:
    if _first_time(message):
        warnings.warn(f"fsdp_compat: {message}", FsdpCompatWarning, stacklevel=2)


def note(patch_id: str, change: str) -> None:
    """Log, once on each rank where it does, that a patch has acted."""
    if _first_time(patch_id):
        logger.info("fsdp_compat %s: %s", patch_id, change)


def announce(patch_id: str, change: str) -> None:
    """As `note`, for a change of the job's numbers or settings. It is printed too: the user may have a workaround."""
    from fsdp_compat.engine import settings

    note(patch_id, change)
    if _first_time(("announced", patch_id)) and _rank() == 0 and not settings.flag(settings.QUIET):
        print(f"fsdp_compat: {change}. To turn this off: {settings.DISABLE}={patch_id}", file=sys.stderr, flush=True)


def is_announced(patch_id: str) -> bool:
    """For a patch that must do some work to learn whether it changes anything."""
    return ("announced", patch_id) in _said


def _first_time(key: object) -> bool:
    if key in _said:
        return False
    _said.add(key)
    return True


def _rank() -> int:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK") or 0)
