"""Lets the wrappers for FSDP1's frozen units stay out of a job that has none."""

from typing import Any

from fsdp_compat.engine.record import Demand
from fsdp_compat.fsdp.param_groups import has_frozen
from fsdp_compat.fsdp.sharded_model import Handler

HAS_FROZEN_UNITS = Demand()


class Freezing(Handler):
    """A unit may be frozen at any time, so each pass looks."""

    fsdp = 1

    def forward_begun(self, *_: Any) -> None:
        if has_frozen(self.model.groups):
            HAS_FROZEN_UNITS.turn_on()
            self.stand_down()
