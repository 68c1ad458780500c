"""FSDP_COMPAT_GUARD=1: before they communicate, the ranks check that they are about to do the same thing.

The checks sit right in front of the collectives, under every patch. So they see what the patches made of a job, and
ranks may differ in any way that costs no collective.
"""

from fsdp_compat.engine.record import Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import modules_of
from fsdp_compat.tools.guard import collectives, fsdp1, fsdp2, groups, names


def targets() -> tuple[Wrap, ...]:
    groups.timeout()  # a bad value should stop the job now, not after the model has loaded
    naming = events.first_use(lambda root: names.learn(modules_of(root)[0]))
    return fsdp1.TARGETS + fsdp2.TARGETS + collectives.TARGETS + naming
