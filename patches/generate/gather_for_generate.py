"""A sharded `generate` gathers every unit again for each token, which takes several times as long as the tokens do.

With this patch it keeps units gathered for the whole call, as many as fit in half of the free memory on every rank. It
is opt-in because that memory is then not there for the cache. Delete it when FSDP can keep units gathered for a call.
"""

from fsdp_compat.engine.record import Harm, Kind, Patch, Range
from fsdp_compat.features.gathering.generation import MAY_STAY
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import UnitState


def state_made(state: UnitState) -> None:
    vars(state)[MAY_STAY] = True


PATCH = Patch(
    id="gather-for-generate",
    fixes="generate gathers each unit once a call, as far as the memory allows",
    symptom="generate under FSDP is many times slower than on one GPU",
    opt_in=True,
    needs=("sharded-generate",),
    kind=Kind.REPAIR,
    harm=Harm.TIME,
    affects={"torch": Range(), "transformers": Range()},
    collective="one all-reduce of a number in each call, in place of most of the gathers",
    targets=events.state_made(state_made),
)
