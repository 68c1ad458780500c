"""An adapter on a model that `from_pretrained` has sharded trains as on one process."""

from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import PEFT, Case

CASES = [
    Case(
        layouts.lora,
        ("tensors", "accumulating"),
        fails_with="weights differ",
        proven_on=("latest",),
        needs=layouts.WITH_TENSORS,
        ranks=4,
    ),
    Case(
        layouts.lora, ("fsdp",), fails_with="weights differ", proven_on=("v5.17",), needs=layouts.LOADED_SHARDED | PEFT
    ),
]
