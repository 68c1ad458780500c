"""What became of a patch in this process."""

import enum
from dataclasses import dataclass

from fsdp_compat.record import Patch


class State(str, enum.Enum):
    ACTIVE = "active"
    PENDING = "pending"  # no target has been imported yet
    NOT_NEEDED = "not needed"
    ABSENT = "package absent"
    DISABLED = "disabled"
    OFF = "off"  # opt-in, and not asked for
    FAILED = "failed"
    DISPLACED = "displaced"  # other code has overwritten it


@dataclass(frozen=True)
class PatchStatus:
    patch: Patch
    state: State
    reason: str

    @property
    def id(self) -> str:
        return self.patch.id
