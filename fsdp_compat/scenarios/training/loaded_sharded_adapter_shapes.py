"""An older peft can put an adapter on a model that `from_pretrained` has sharded."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import PEFT, Case

CASES = [
    Case(
        layouts.lora,
        ("fsdp",),
        fails_with="must match the size",
        proven_on=("v5.17",),
        needs=layouts.LOADED_SHARDED | PEFT,
    ),
]
