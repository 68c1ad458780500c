"""Under FSDP1 with CPU offload, a step of two backward passes must train on both."""

from fsdp_compat.scenarios import uneven_use
from fsdp_compat.scenarios.case import Case


def accumulate(use: str, *flags: str) -> str:
    """Every rank uses every parameter, or the ranks use different `experts` of a unit, or different `units`."""
    blocks: set[type] = {uneven_use.Mixture, uneven_use.Expert} if use == "units" else {uneven_use.Mixture}

    def inputs(number: int, rank: int) -> dict[str, object]:
        return uneven_use.routed_inputs(number, rank) | ({"route": [0, 1, 2, 3]} if use == "all" else {})

    return uneven_use.train(1, uneven_use.Routed(), blocks, inputs, 8, "offload", "accumulate", *flags)


CASES = [
    Case(accumulate, flags, fails_with="weights differ", proven_on=stacks, needs_device=True)
    for flags, stacks in {
        ("all",): ("latest", "v4.57"),
        ("all", "flat", "bf16"): ("latest",),
        ("all", "no-shard"): ("latest",),
        ("experts", "zero2"): ("latest",),
        ("units",): ("latest", "v4.57"),
        ("units", "flat", "no-shard"): ("latest",),
    }.items()
]
