"""How the package speaks to the user: its error, its warning and its log line."""

import logging
import os
import sys
import warnings

logger = logging.getLogger("fsdp_compat")
_said: set[object] = set()


class FsdpCompatError(RuntimeError):
    """A job cannot go on correctly. The message names the cause and the way out."""


class FsdpCompatWarning(UserWarning):
    """A patch could not be applied, or a setting was ignored or corrected."""


def warn_once(message: str) -> None:
    if _first_time(message):
        warnings.warn(f"fsdp_compat: {message}", FsdpCompatWarning, stacklevel=2)


def note(patch_id: str, change: str) -> None:
    """Log, once and on rank 0, that a patch has changed what this run does."""
    if _first_time(patch_id) and _rank() == 0:
        logger.info("fsdp_compat %s: %s", patch_id, change)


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
