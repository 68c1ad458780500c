"""A model that `from_pretrained` has sharded resumes where an uninterrupted run would be."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case

CASES = [
    Case(
        layouts.resume,
        ("fsdp",),
        fails_with="Resuming is not supported",
        proven_on=("latest",),
        needs=layouts.LOADED_SHARDED,
    ),
]
