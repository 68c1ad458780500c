"""An older Trainer trains and saves a model that `from_pretrained` has sharded."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case

CASES = [
    Case(
        layouts.save, ("fsdp",), fails_with="incompatible with DDP", proven_on=("v5.17",), needs=layouts.LOADED_SHARDED
    ),
]
