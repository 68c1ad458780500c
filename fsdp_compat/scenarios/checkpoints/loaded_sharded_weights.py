"""Trainer loads the best weights into a mixture that `from_pretrained` has sharded."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case

CASES = [
    Case(
        layouts.best_model,
        ("fsdp", "mixture"),
        fails_with="in loading state_dict|While copying the parameter",
        proven_on=("latest", "v5.17"),
        needs=layouts.LOADED_SHARDED,
        also_without=("load-whole-weights",),
    ),
]
