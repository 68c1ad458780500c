"""Under FSDP with tensor parallelism, Trainer predicts each row once."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case

CASES = [
    Case(
        layouts.predict,
        ("tensors",),
        fails_with="predictions for 10 rows",
        proven_on=("latest",),
        needs=layouts.WITH_TENSORS,
        ranks=4,
    ),
    Case(
        layouts.predict,
        ("launched-tensors",),
        fails_with="predictions for 10 rows",
        proven_on=("v4.57",),
        needs=layouts.LAUNCHED_TENSORS,
        ranks=4,
    ),
]
