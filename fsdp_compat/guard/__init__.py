"""FSDP_COMPAT_GUARD=1: before they communicate, the ranks check that they are about to do the same thing.

The checks sit right in front of the collectives, under every patch. So they see what the patches made of a job, and
ranks may differ in any way that costs no collective.
"""

from fsdp_compat.guard import collectives, fsdp1, fsdp2, groups
from fsdp_compat.guard.errors import GuardError
from fsdp_compat.record import Wrap

__all__ = ["GuardError", "targets"]


def targets() -> tuple[Wrap, ...]:
    groups.timeout()  # a bad value should stop the job now, not after the model has loaded
    return fsdp1.TARGETS + fsdp2.TARGETS + collectives.TARGETS
