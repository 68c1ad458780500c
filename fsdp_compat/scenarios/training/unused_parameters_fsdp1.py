"""Under FSDP1, weight decay and momentum must leave alone the experts that no rank used."""

from fsdp_compat.scenarios import uneven_use
from fsdp_compat.scenarios.case import Case


def experts(*flags: str) -> str:
    return uneven_use.train(1, uneven_use.Routed(), {uneven_use.Mixture}, uneven_use.routed_inputs, 8, *flags)


DIFFER = "weights differ"
CASES = [
    Case(experts, fails_with=DIFFER, proven_on=("latest", "v4.57", "oldest")),
    Case(experts, ("flat",), fails_with=DIFFER, proven_on=("v4.44",), ranks=3),
    Case(experts, ("no-sync", "zero2"), fails_with=DIFFER, proven_on=("latest",)),
    Case(experts, ("accumulate", "flat"), fails_with=DIFFER, proven_on=("latest",)),
    Case(experts, ("offload", "flat"), fails_with=DIFFER, proven_on=("latest",)),
    Case(experts, fails_with=DIFFER, proven_on=("latest",), ranks=1),
]
