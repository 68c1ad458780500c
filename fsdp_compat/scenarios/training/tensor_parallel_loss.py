"""Under FSDP with tensor parallelism, Trainer's loss is one process's."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case

CASES = [
    Case(
        layouts.loss,
        ("launched-tensors", "causal"),
        fails_with="the loss is 9",
        proven_on=("v4.57",),
        needs=layouts.LAUNCHED_TENSORS,
        ranks=4,
    ),
    Case(
        layouts.loss,
        ("tensors", "causal", "unaveraged"),
        fails_with="the loss is 9",
        proven_on=("latest",),
        needs=layouts.WITH_TENSORS,
        ranks=4,
    ),
]
